// Paths are relative, so that the page works under a proxy's prefix.

export const savedKey = () => sessionStorage.getItem("key");

// A header carries bytes, so the key is kept as those of its UTF-8.
export const saveKey = (key) =>
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(key)));

/** Throws an error whose `status` is the gateway's, or undefined if it gave no answer. */
export async function ask(path, body) {
  const headers = savedKey() ? { "x-api-key": savedKey() } : {};
  const post = body && {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  let response, value;
  try {
    response = await fetch(path, post ?? { headers });
    value = await response.json();
  } catch {
    throw new Error("The gateway does not answer.");
  }
  if (response.ok) return value;
  throw Object.assign(new Error(value.error?.message ?? response.statusText), { status: response.status });
}
