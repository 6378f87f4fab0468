"""`python -m rekindle_mlx ARGS` is `mlx_lm.server ARGS` with the store behind its prompt cache."""

from . import settings


def main() -> None:
    """Becomes the mlx-lm server."""
    disk_bits, version = settings.disk_bits(), settings.version_of("mlx-lm", (0, 32))
    from .server import serve

    serve(version, disk_bits)


if __name__ == "__main__":
    main()
