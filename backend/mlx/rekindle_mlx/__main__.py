"""`python -m rekindle_mlx ARGS` is `mlx_lm.server ARGS` with the store behind its prompt cache."""

from rekindle_store import DeclinedError, give_up

from . import settings


def main() -> None:
    """Becomes the mlx-lm server."""
    disk_bits, version = settings.disk_bits(), settings.version_of("mlx-lm", (0, 32))
    try:
        from .server import serve
    except (ImportError, AttributeError) as error:
        give_up(DeclinedError(f"the launcher does not fit this mlx-lm ({error}); upgrade rekindle"))
    serve(version, disk_bits)


if __name__ == "__main__":
    main()
