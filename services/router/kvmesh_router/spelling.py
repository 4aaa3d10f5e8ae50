"""Finds the route that a client meant, whether or not its base URL ended in /v1 or a slash."""

from collections.abc import Collection

# A reverse proxy that passes only /v1 must not reach these.
_NEVER_UNDER_V1 = ("/admin", "/metrics", "/pool", "/page")
# Without /v1 these are llama-server's own, whose replies OpenAI's SDKs cannot read.
_TWO_DIALECTS = ("/completions", "/embeddings")


def meant(path: str, routes: Collection[str], user_agent: str) -> str:
    if path in _TWO_DIALECTS and "OpenAI/" in user_agent:
        return f"/v1{path}"
    if path in routes:
        return path
    tidy = bare = "/" + "/".join(filter(None, path.split("/")))
    while bare.startswith("/v1/"):
        bare = bare.removeprefix("/v1")
    if tidy in routes:
        return meant(tidy, routes, user_agent)
    if f"/v1{bare}" in routes:
        return f"/v1{bare}"
    return bare if bare in routes and not bare.startswith(_NEVER_UNDER_V1) else tidy
