"""A server's URL, as people type or paste it."""


def base_url(text: str) -> str:
    text = text.strip()
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
