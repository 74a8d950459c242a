"""The planner's numbers, with their reasons. docs/reference/planner.md says what each mechanism gains."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    # What the Fleet itself costs.
    task_s: float = 30e-6  # a lane's own time for each task
    call_s: float = 300e-6  # to a lane and back
    round_trip_s: float = 1e-3  # from the end of a task, through the caller, to the start of its reader

    # Prices. Computing them takes a millisecond, so it is skipped for a queue shorter than this.
    least_priced_s: float = 5e-3
    repriced_share: float = 0.25  # prices are computed again once this share of the queue has changed
    least_repriced: int = 8  # and at least this many tasks, or a short queue would be priced at every step

    # Ranking. Scores are counted in bands. One band is a difference of about 8% in load times price.
    band: float = 0.08  # priced costs closer than this are equal: estimates are no better
    long_first: float = 0.02  # bands gained by a task that is e times longer. It only breaks ties
    short_first: float = 4.0  # bands gained by one e times shorter, in a stream: waits then matter most
    urgency: float = 30.0  # bands gained by a task with e times less slack
    suited: float = 1.2  # a device suits a task if its cost there is within this factor of the least
    consumer_first: float = 12.0  # bands for freeing a large result: like a tail of a third of the graph
    few_readers: int = 4  # a result with more readers to come is not about to be freed
    tries: int = 6  # sorts that a free lane considers, which bounds a decision's cost

    # Declining.
    declines: bool = True
    tie: float = 1.03  # ends closer than this are equal, and then starting now is safer than waiting
    lateness: float = 0.5  # a lane that is overdue by t seconds is expected to need this times t more
    trial_share: float = 0.1  # a device waits this share of its own time for a task while a GPU tries it

    # Links. Transfers are booked if those of all lanes together could take this share of a task's time.
    link_share: float = 0.25
    link_doubt: float = 0.25  # a transfer may take this much longer: a link is measured idle, and at its best

    # The graph.
    slack_share: float = 0.3  # a task may use up this share of its slack. Later tasks need some too
    doubt: float = 10.0  # an untimed function may be this many times slower on a core than its class's kernel
    counts_reader: bool = True  # a task's cost includes moving its result to its reader
    keeps_leeway: bool = True  # a lane is not kept busy past the time when the longest path needs it
    walk_s: float = 100e-6  # pause between walks of the graph, per task. Walks then take a few percent
    walk_overhead: int = 300  # a walk also computes prices, which costs as much as this many tasks
    walked_share: float = 0.5  # walk sooner if this share of the tasks is new. The total cost stays linear
    rest_share: float = 0.3  # an unchanged graph is walked again after this share of its age or time left

    # Streams.
    stream_ends_after: int = 16  # runs that finish with no arrival between them
    forgetting: float = 0.01  # crowding is a mean over about a hundred arrivals
    most_crowded: float = 0.9  # so a device that is always busy counts as ten times dearer

    # Aging. A round lasts for this many starts per queued task, plus a constant. So few tasks become overdue.
    round_per_task: float = 2.0
    least_round: int = 32

    # Exploring: the share of time that may go to trying a device.
    explore_doubted: float = 0.1  # one that is untried or was found slow
    explore_known: float = 0.01  # any other, and any in a graph, where one slow task holds up the rest
    explore_every: int = 4  # look at every fourth decision only, since looking costs as much as deciding
    explore_queue: int = 4  # only up to this many tasks per lane. More reach every useful device anyway
    explore_among: int = 8  # devices looked at, and decisions before one is tried again

    # Batching.
    batch_s: float = 8e-3  # a batch's length, at which the call itself costs a few percent
    gpu_batch_s: float = 20e-3  # in a long queue. Taking a call holds up launches, as both need the GIL
    least_gpu_batch_s: float = 3e-3  # a GPU waits for its last kernel at the end of each call
    most_batched: int = 512  # bounds a message's size
    fair_share: float = 0.5  # of the queue's length in time, so that lanes end together

    # Prefetching and sending ahead.
    cpu_runs: int = 2  # runs that a lane holds at once: one computes, and one is on its way
    gpu_runs: int = 3  # as on a CPU, and a third whose inputs are being uploaded
    runs_ahead: int = 2  # further runs, of tasks that read the lane's own results
    prefetch_s: float = 0.1  # nothing is queued behind a longer run: it would save too little

    # Opening lanes.
    opening_share: float = 0.05  # a lane serves later tasks too, so one task is charged only this much
    remembers_forgone: bool = True  # what a closed device would have saved counts towards opening it


DEFAULT = Tuning()
