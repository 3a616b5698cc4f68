"""An order of the queries in which a tile of them is a square of the image."""

from dataclasses import replace

from nbkern.kernels.deformable.levels import Levels
from nbkern.kernels.deformable.plan import SQUARE_ROWS
from nbkern.kernels.deformable.teams import Team, Teams
from nbkern.tile import convert, device_function, int32, uint32
from nbkern.tile.experimental import Scalar


def team_in_square(teams: Teams, tile: Scalar, number: Scalar, levels: Levels) -> Team:
    """As many queries as pixels are taken to be those pixels, as in an encoder. If they are not, no harm is done."""
    team = teams.team(tile, number)
    return replace(team, query=_in_strips(levels, team.query, teams.queries == levels.pyramid.pixels))


@device_function
def _in_strips(levels: Levels, query: int, queries_are_pixels: bool) -> int:
    """Walks each level in strips of rows, a column at a time."""
    if not queries_are_pixels:
        return query
    start, height, width = query, 1, 1
    for level in levels:
        if level.start <= query < level.end:
            start, height, width = level.start, level.height, level.width
    top = _quotient(query - start, width) // SQUARE_ROWS * SQUARE_ROWS
    rows, within = min(height - top, SQUARE_ROWS), query - start - top * width
    column = _quotient(within, rows)
    return start + (top + within - column * rows) * width + column


def _quotient(count: Scalar, size: Scalar) -> Scalar:
    return convert(convert(count, uint32) // convert(size, uint32), int32)
