"""The mechanisms that a benchmark can switch off, to see what each is worth.

One stays only while some day in `benchmarks/ablation.py` is clearly worse without it. Its
thresholds are at the top of the file that has it.
"""

from msgspec import Struct


class Tuning(Struct, frozen=True, kw_only=True):
    # Failures.
    singling_out: bool = True
    extra_tries: bool = True  # for a call that is shed, and has nowhere else to go
    circuit: bool = True
    tolerance: bool = True  # a degraded endpoint's circuit stays closed
    relapses: bool = True  # an outage soon after another is recognised sooner
    retry_budget: bool = True
    # Rates.
    slow_start: bool = True
    learned_rate: bool = True
    doubted_repeats: bool = True  # a request's second 429 teaches no rate
    quick_climb: bool = True  # where measurements disagree
    noise: bool = True
    reserved_output: bool = True  # a limit on `max_tokens` is no noise
    advertised_limits: bool = True
    checked_headers: bool = True  # a rate is measured too, if they mislead
    cache_estimates: bool = True
    # Open calls.
    open_call_cap: bool = True
    learned_concurrency: bool = True
    early_cuts: bool = True  # when deadlines are at risk
    collapse: bool = True
    checked_cuts: bool = True
    lapsing: bool = True
    mixed_priorities: bool = True
    backlog_window: bool = True
    # The queue.
    newest_when_late: bool = True
    newest_when_stuck: bool = True
    guessed_deadlines: bool = True
    passing: bool = True
    reserve: bool = True
    standing_queues: bool = True  # a call goes to its fallback, and does not join one
    begun_first: bool = True
    # Caches.
    affinity: bool = True
    spreading: bool = True  # of a prefix that many read
    warming: bool = True
    working_set: bool = True
    cache_marks: bool = True
    # Silence and speed.
    hedges: bool = True
    hedge_budget: bool = True
    uneven_waits: bool = True  # a hedge waits longer where answers differ more
    rescue_credit: bool = True
    outage_hedges: bool = True
    probe_hedges: bool = True
    stalls: bool = True
    stream_stalls: bool = True  # after the first content
    replica_speed: bool = True
