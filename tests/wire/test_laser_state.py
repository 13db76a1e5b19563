"""The guard's state machine, on a simulated clock and a simulated device with faults."""

import math
import os
import random
from dataclasses import dataclass, field

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamloc.wire.laser_state import LaserStateMachine, State
from streamloc.wire.messages import ANALYZER_MESSAGE_TYPES, Feedback, LaserLimits, ProtocolError, decode_message

TICK_S = 0.05


@dataclass
class Fault:
    """Affects the next `count` calls of `method`."""

    method: str
    kind: str  # "raise", "block", "nan", "none", "spike" or "ignore"
    count: float = 1
    duration_s: float = 0  # of a blocked call
    applies_first: bool = False  # whether a `set` takes effect before it raises or blocks


@dataclass
class Rig:
    """A state machine and its device, which rounds levels to multiples of `step` and reports them `delay_s` late."""

    level: float = 0.0
    limits: LaserLimits = field(default_factory=lambda: LaserLimits(ceiling=20))
    step: float = 0
    rounding: object = round
    delay_s: float = 0

    def __post_init__(self):
        self.now, self.turn, self.target = 0.0, 0, None
        self.reports, self.commanded_levels, self.faults, self.running_calls = [], [], [], []
        self.history = [(-math.inf, self.level)]
        self.machine = LaserStateMachine(self.limits, self.reports.append)
        self.advance(TICK_S)

    @property
    def causes(self):
        return {report.cause for report in self.reports}

    def set_level(self, level):
        self.level = float(self.step * self.rounding(level / self.step) if self.step else level)
        self.history.append((self.now, self.level))

    def command(self, level, duration_s=0.2):
        """Send `level`, and repeat it for `duration_s` as the analyzer does."""
        self.target = level
        self.machine.handle_command(Feedback(turn=self.turn, level=level, frame=0, lifetime_s=1.5), self.now + 1.5)
        self.advance(duration_s)
        self.target = None

    def advance(self, duration_s):
        for _ in range(round(duration_s / TICK_S)):
            self.now += TICK_S
            if self.target is not None:
                self.command(target := self.target, 0)
                self.target = target
            while self._complete_call() or self._start_call():
                pass

    def stop(self):
        self.machine.stop("end", "", self.now)

    def run_until_ended(self):
        self.stop()
        while not self.machine.has_ended:
            self.advance(TICK_S)
            assert self.now < 1000

    def _start_call(self):
        if not (call := self.machine.poll(self.now)):
            return False
        method = "get" if call.level is None else "set"
        fault = next((fault for fault in self.faults if fault.method == method and fault.count), Fault(method, ""))
        fault.count -= 1
        result = None
        if method == "get":
            reading = next(level for time_s, level in reversed(self.history) if time_s <= self.now - self.delay_s)
            result = {"nan": math.nan, "none": None, "spike": 17.0}.get(fault.kind, reading)
        else:
            self.commanded_levels.append(call.level)
            if fault.applies_first:
                self.set_level(call.level)
        applies_last = method == "set" and fault.kind in ("", "block") and not fault.applies_first
        result = OSError("port busy") if fault.kind == "raise" else result
        self.running_calls.append((self.now + fault.duration_s, call, result, applies_last))
        return True

    def _complete_call(self):
        if not (entry := next((entry for entry in self.running_calls if entry[0] <= self.now), None)):
            return False
        self.running_calls.remove(entry)
        _, call, result, applies_last = entry
        if applies_last:
            self.set_level(call.level)
        self.machine.complete_call(call, result, self.now)
        return True


def create_random_rig(rng):
    ceiling = rng.choice([5, 20, 100])
    step = rng.choice([0, 0, 1e-4, 0.1, 1, ceiling / 255, ceiling / 10, ceiling / 4])
    rounding = rng.choice([round, math.floor, math.ceil])
    level = rng.choice([0, rng.uniform(0, ceiling / 2)])
    delay_s = rng.choice([0, 0, 0.1, 0.4, 1.5])
    return Rig(step * round(level / step) if step else level, LaserLimits(ceiling=ceiling), step, rounding, delay_s)


def create_random_fault(rng):
    if rng.random() < 0.5:
        kind = rng.choice(["raise", "block", "nan", "none"])
        duration_s = rng.choice([0.3, 1, 5, math.inf]) if kind == "block" else 0
        return Fault("get", kind, rng.choice([1, 3, 20, math.inf]), duration_s)
    if rng.random() < 0.5:
        return Fault("set", "raise", rng.choice([1, 3, 20]), applies_first=rng.random() < 0.5)
    return Fault("set", "block", rng.choice([1, 2]), rng.choice([0.3, 1, 5, 80]), rng.random() < 0.5)


def steer_randomly(rig, rng):
    level = rng.uniform(0, 0.9 * rig.limits.ceiling)
    for _ in range(rng.randint(1, 15)):
        rig.command(level, rng.choice([0.1, 0.1, 0.1, 0.5]))
        level = min(level * rng.uniform(0.8, 1.25), 0.9 * rig.limits.ceiling)


def iter_seeds(count):
    return range(count * int(os.environ.get("STREAMLOC_FUZZ", 1)))


def test_laser_is_safe_after_any_sequence_of_faults():
    for seed in iter_seeds(600):
        rig = create_random_rig(rng := random.Random(seed))
        initial_level, manual_levels = rig.level, []
        for _ in range(rng.randint(1, 12)):
            match rng.choices(["steer", "fault", "pause", "off", "arm", "signal", "manual"], [8, 3, 1, 1, 3, 1, 1])[0]:
                case "steer":
                    steer_randomly(rig, rng)
                case "fault":
                    rig.faults.append(create_random_fault(rng))
                case "pause":
                    rig.advance(rng.choice([0.3, 2, 6]))
                case "off":
                    rig.command(None)
                case "arm":
                    rig.turn = max(rig.turn + 1, rig.reports[-1].next_turn)
                case "signal":
                    rig.machine.interrupt_turn("SIGHUP")
                case "manual":
                    rig.set_level(rng.uniform(0, rig.limits.ceiling))
                    manual_levels.append(rig.level)
        if restore := rng.choice([None, "before the end", "after the end"]):
            if restore == "after the end":
                rig.stop()
                rig.advance(rng.uniform(0, 1))
            rig.set_level(initial_level)
            rig.advance(rng.uniform(0, 1))
        rig.run_until_ended()
        rig.advance(0 if not rig.running_calls else 100)
        assert all(0 <= level <= rig.limits.ceiling for level in rig.commanded_levels), seed
        assert not any(rig.commanded_levels) or rig.level in (0, *manual_levels), seed
        assert manual_levels or restore or "manual" not in rig.causes, seed


def test_rounded_or_late_readback_neither_disarms_nor_counts_as_manual():
    for seed in iter_seeds(300):
        rig = create_random_rig(rng := random.Random(seed))
        for _ in range(3):
            steer_randomly(rig, rng)
        assert rig.causes <= {"read", "command"}, seed
        rig.run_until_ended()
        assert rig.level == 0, seed


@pytest.mark.parametrize("device", [{}, {"level": 3}, {"step": 1}, {"delay_s": 0.4}, {"step": 1, "delay_s": 0.4}])
@pytest.mark.parametrize("manual_level", [0, 2, 7, 25])
def test_manual_level_is_kept_until_the_next_turn_and_after_the_run(device, manual_level):
    for arms_again in (False, True):
        rig = Rig(**device)
        rig.command(4.6, 1)
        rig.set_level(manual_level)
        rig.command(4.6, 0.5)
        rig.command(6, 5)
        assert (rig.reports[-1].cause, rig.level) == ("manual", manual_level)
        if arms_again:
            rig.turn += 1
            rig.command(8, 1)
            assert (rig.machine.state, rig.level) == (State.STEERING, 8)
        rig.run_until_ended()
        assert rig.level == (0 if arms_again else manual_level)


@pytest.mark.parametrize(("elapsed_s", "expected_level"), [(1, 0), (6, 4.99)])
def test_small_change_is_manual_only_long_after_a_command(elapsed_s, expected_level):
    rig = Rig()
    rig.command(5, elapsed_s)
    rig.set_level(4.99)
    rig.command(5)
    assert rig.machine.state is not State.STEERING
    rig.run_until_ended()
    assert rig.level == expected_level


def test_one_spurious_reading_does_not_leave_the_laser_on():
    rig = Rig()
    rig.command(5, 10)
    rig.faults.append(Fault("get", "spike"))
    rig.command(5, 1)
    assert rig.level == 0


def test_expired_turn_sets_the_safe_level_and_ignores_its_later_commands():
    rig = Rig(3, LaserLimits(ceiling=20, safe=1))
    rig.turn = 4
    rig.command(5)
    rig.advance(2)
    for rig.turn in (3, 4):
        rig.command(7)
    assert (rig.commanded_levels, rig.reports[-1].cause) == ([5, 1], "lapsed")


@pytest.mark.parametrize(
    ("device", "fault", "level", "message"),
    [
        ({}, Fault("set", "ignore"), 10, "reads 0 after being set to 10"),
        ({}, Fault("set", "raise", 4), 10, "port busy"),
        ({}, Fault("get", "nan", math.inf), 10, "nan"),
        ({}, Fault("get", "block", 1, math.inf), 10, "get took over"),
        ({"step": 3}, Fault("get", ""), 20, "over the ceiling"),
        ({"step": 15, "rounding": math.ceil}, Fault("get", ""), 1, "rounding or a manual change"),
    ],
)
def test_device_fault_ends_the_turn_at_the_safe_level(device, fault, level, message):
    rig = Rig(**device)
    rig.faults.append(fault)
    rig.command(level, 5)
    assert (rig.commanded_levels[-1], rig.level, rig.reports[-1].next_turn) == (0, 0, 1)
    assert any(report.cause == "error" and message in report.note for report in rig.reports)


@pytest.mark.parametrize(
    ("fault", "expected_state"),
    [
        (Fault("set", "ignore", 3), State.CLOSED),
        (Fault("set", "ignore", math.inf), State.FAILED),
        (Fault("set", "raise", math.inf), State.FAILED),
    ],
)
def test_safe_level_is_verified_and_retried(fault, expected_state):
    rig = Rig()
    rig.command(5)
    rig.faults.append(fault)
    rig.run_until_ended()
    assert rig.machine.state is expected_state
    assert (rig.level, rig.machine.may_be_raised) == ((0, False) if expected_state is State.CLOSED else (5, True))


@pytest.mark.parametrize(("is_armed", "has_successor"), [(False, False), (True, True)])
def test_restored_level_is_kept_if_feedback_was_not_used_or_the_next_run_has_begun(is_armed, has_successor):
    rig = Rig(3)
    if is_armed:
        rig.command(5)
    rig.stop()
    rig.advance(0.5)
    rig.machine.has_successor = has_successor
    rig.set_level(3)
    rig.run_until_ended()
    assert rig.level == 3


any_value = st.none() | st.booleans() | st.floats() | st.integers(-(2**63), 2**63) | st.text(max_size=5) | st.binary()
headers = st.fixed_dictionaries(
    {
        "type": st.just("feedback"),
        "turn": st.integers(0, 3) | st.just(2**48),
        "level": st.floats() | st.floats(19, 22) | any_value | st.lists(any_value, max_size=2),
        "frame": st.just(0),
        "lifetime_s": st.just(1) | any_value,
    }
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(headers.map(msgpack.packb) | st.binary(), max_size=12), st.booleans())
def test_level_stays_within_limits_for_arbitrary_messages(messages, whole_numbers):
    rig = Rig(3, LaserLimits(ceiling=20.6, safe=1, whole_numbers=whole_numbers))
    for message in messages:
        try:
            rig.machine.handle_command(decode_message(message, ANALYZER_MESSAGE_TYPES), math.inf)
        except ProtocolError:
            continue
        rig.advance(TICK_S)
    assert all(type(level) is float and 1 <= level <= 20.6 for level in rig.commanded_levels)
    assert not whole_numbers or all(level % 1 == 0 for level in rig.commanded_levels)
