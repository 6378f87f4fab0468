"""`python -m rekindle_vllm_mlx ARGS` is `vllm-mlx serve ARGS` with the store behind its prompt cache."""

from rekindle_mlx import settings
from rekindle_store import DeclinedError, give_up


def main() -> None:
    """Becomes the vllm-mlx server."""
    disk_bits = settings.disk_bits()
    versions = settings.version_of("vllm-mlx", (0, 6)), settings.version_of("mlx-lm", (0, 31))
    try:
        from .server import serve
    except (ImportError, AttributeError) as error:
        give_up(DeclinedError(f"the launcher does not fit this vllm-mlx ({error}); upgrade rekindle"))
    serve(versions, disk_bits)


if __name__ == "__main__":
    main()
