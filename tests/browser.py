"""Headless Chromium, for the inspector's tests and pictures."""

import contextlib
import shutil

import pytest
from playwright.async_api import async_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextlib.asynccontextmanager
async def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    async with async_playwright() as playwright:
        # It resolves no name, so it reaches nothing but the gateway on loopback.
        flags = [
            "--disable-gpu",
            "--disable-quic",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        async with await playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as chromium:
            yield chromium
