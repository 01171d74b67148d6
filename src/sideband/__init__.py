"""A token-exact gateway between agents and self-hosted open models."""

from sideband.codec.prompt import Prompt
from sideband.errors import BadRequest, SetupError
from sideband.library import Codec

__all__ = ["BadRequest", "Codec", "Prompt", "SetupError"]
