"""A clock for `options(tune=True)` that a test sets."""

from nbkern.launch import cache
from nbkern.launch.cache import winners
from nbkern.launch.memo import Memo
from nbkern.runtime.emulated import EmulatedDevice


class Clock:
    """`seconds` is given a candidate's place among those timed, their count and the round."""

    def __init__(self, monkeypatch, device_type=EmulatedDevice, runs_them=False):
        self.contests, self.seconds = [], lambda place, count, turn: 1.0 - 0.5 * (place == count - 1)

        def time(device, works, before, stream):
            if is_first_round := len(set(works)) == len(works):
                self.contests.append(list(works))
            for work in works if runs_them and is_first_round else ():
                before(stream)
                work(stream)
            known = self.contests[-1]
            return [self.seconds(known.index(it), len(known), at // len(known)) for at, it in enumerate(works)]

        monkeypatch.setattr(device_type, "has_clock", True)
        monkeypatch.setattr(device_type, "time", time)
        if not runs_them:  # for dry runs
            monkeypatch.setattr(cache, "key_if_missing", lambda *_: None)
            monkeypatch.setattr(device_type, "clear", lambda *_: None)


def keep_winners_in(folder, monkeypatch):
    """None is known in memory. The kernels stay where they are."""
    monkeypatch.setattr(winners, "_FOLDER", folder)
    monkeypatch.setattr(winners, "_known", Memo(1024))
