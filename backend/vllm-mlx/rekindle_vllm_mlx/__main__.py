"""`python -m rekindle_vllm_mlx ARGS` is `vllm-mlx serve ARGS` with the store behind its prompt cache."""

from rekindle_mlx import settings


def main() -> None:
    """Becomes the vllm-mlx server."""
    disk_bits = settings.disk_bits()
    versions = settings.version_of("vllm-mlx", (0, 6)), settings.version_of("mlx-lm", (0, 31))
    from .server import serve

    serve(versions, disk_bits)


if __name__ == "__main__":
    main()
