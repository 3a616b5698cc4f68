"""Pictures of tiles, fragments and pipelines, which need matplotlib and no GPU. See `docs/pictures.md`."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("nbkern.pictures needs matplotlib: install nbkern with its `plot` extra.") from error

from nbkern.pictures.fragments import fragment
from nbkern.pictures.swizzles import swizzle
from nbkern.pictures.timelines import timeline

__all__ = ["fragment", "swizzle", "timeline"]
