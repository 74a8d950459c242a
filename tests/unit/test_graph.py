"""The graph of tasks and values, with a model of a cluster in the place of Ray."""

import gc
import random
import weakref

import pytest

from passport.model.errors import TaskLostError
from passport.placement import graph_messages as g
from passport.placement.graph import Graph
from passport.placement.values import Facts, State, Value

MB = 2**20


class World:
    """A task's value is its number plus its inputs' values. `data` is that, with its node or card."""

    def __init__(self, *nodes, spare_bytes=0):
        self.graph, self.nodes = Graph("home", spare_bytes), ["home", *nodes]
        self.card, self.card_node = "card 0", nodes[0]
        self.ready, self.saves, self.published, self.runs = [], [], {}, []
        self.downloads = 0  # of results that were not allowed to stay on the card
        for node in self.nodes:
            self.tell(g.NodeUp(node))

    def tell(self, event):
        instructions = self.graph.handle(event)
        self.graph.check()
        for each in instructions:
            if type(each) is g.Ready:
                self.ready.append(each.task)
            elif type(each) is g.Save:
                self.saves.append(each)
            elif type(each) is g.Publish and each.value.held:
                self.published[each.value] = each.value.error or each.value.data

    def submit(self, number, *inputs, retries=3):
        task = Value(number, tuple(dict.fromkeys(inputs)), f"t{number}", retries, job_bytes=100)
        self.tell(g.Submitted(task))
        return task

    def release(self, task):
        self.published.pop(task, None)
        self.tell(g.Released(task))

    def run(self, node, place=0, large=True):
        task = self.ready.pop(place)
        if task.state is not State.ACTIVE:
            return
        gone = [v for v in task.inputs if v.facts and v.data and not self.has(v.data)]
        if not all(map(Graph.is_readable, task.inputs)):
            self.tell(g.Returned(task))
        elif gone:
            self.tell(g.Unreadable(gone[0], gone[0].data))
            self.tell(g.Returned(task))
        else:
            self.runs.append(task.job)
            total = task.job + sum(value.data[0] for value in task.inputs)
            facts = Facts(b"", MB, nodes=frozenset([node])) if large else None
            self.tell(g.Made(task, (total, node), facts, node if large else None))

    def has(self, data):
        return data[1] in (*self.nodes, self.card)

    def run_on_card(self, place=0, count=1):
        """With up to `count` - 1 tasks that are sent ahead. Their answers come in any order."""
        batch = [self.ready.pop(place)]
        if batch[0].state is not State.ACTIVE:
            return
        if (
            not all(Graph.is_readable(v) and self.has(v.data) for v in batch[0].inputs)
            or self.card_node not in self.nodes
        ):
            self.ready.insert(place, batch[0])
            self.run("home", place)
            return
        for task in batch:
            for reader in task.readers:
                at_hand = (v in batch or (Graph.is_readable(v) and self.has(v.data)) for v in reader.inputs)
                if (
                    len(batch) < count
                    and reader.state is State.WAITING
                    and reader not in batch
                    and all(at_hand)
                ):
                    batch.append(reader)
        self.tell(g.Sent(batch))
        totals = {}
        for task in batch:
            self.runs.append(task.job)
            totals[task] = task.job + sum(totals[v] if v in totals else v.data[0] for v in task.inputs)
        for task in sorted(batch, key=lambda task: totals[task] % 3):
            stays, node = task.may_stay, self.card_node
            facts = Facts(b"", MB, None, frozenset([node]), frozenset(["gpu"]), on_card=stays)
            card, self.downloads = self.card if stays else None, self.downloads + (not stays)
            self.tell(g.Made(task, (totals[task], card or node), facts, node, card=card))

    def save(self):
        value, data = self.saves.pop(0)
        place = self.card_node if data[1] == self.card else "home"
        self.tell(g.Saved(value, data, (data[0], place) if self.has(data) else None))

    def kill_card(self):
        card, self.card = self.card, self.card + "0"
        self.tell(g.CardLost(card))

    def finish(self, node):
        while self.ready or self.saves:
            self.run(node) if self.ready else self.save()

    def kill(self, node):
        self.nodes.remove(node)
        self.tell(g.NodeLost(node, True))
        if node == self.card_node:
            self.kill_card()
            self.card_node = self.nodes[-1]

    def read(self, task, node="home"):
        self.finish(node)
        self.tell(g.Wanted(task))
        self.finish(node)
        found = self.published[task]
        if not isinstance(found, Exception) and task.facts and found[1] not in self.nodes:
            self.tell(g.Unreadable(task, found))
            self.finish(node)
            found = self.published[task]
        return found if isinstance(found, Exception) else found[0]


def given(size_bytes):
    facts = Facts(b"", size_bytes)
    return Value(state=State.DONE, data=(1, "home"), facts=facts, held=False, kept_bytes=size_bytes)


def test_a_long_chain_is_made_again_from_its_start():
    world = World("a")
    last = world.submit(1)
    for _ in range(1199):
        world.finish("a")
        before, last = last, world.submit(1, last)
        world.release(before)
    world.finish("a")
    assert before.data is None
    world.kill("a")
    assert world.read(last) == 1200 and len(world.runs) == 2400


def test_a_task_without_retries_never_runs_twice():
    world = World("a")
    once = world.submit(1, retries=0)
    world.finish("a")
    world.kill("a")
    assert isinstance(world.read(world.submit(2, once)), TaskLostError) and world.runs == [1]


def test_the_inputs_that_a_chain_has_consumed_are_let_go():
    world, inputs = World("a"), weakref.WeakSet()
    last = world.submit(0)
    for _ in range(100):
        inputs.add(extra := given(MB))
        before, last = last, world.submit(0, last, extra)
        world.finish("a")
        world.release(before)
    gc.collect()
    assert len(inputs) <= 6
    world.kill("a")
    assert world.read(last) == 100 and len(world.runs) <= 107


@pytest.mark.parametrize("on_card", [False, True])
def test_a_second_reader_of_each_step_does_not_keep_them(on_card):
    world, inputs = World("a", spare_bytes=20 * MB), weakref.WeakSet()
    last = world.submit(0)
    for _ in range(100):
        inputs.add(extra := given(MB))
        before, side, last = last, world.submit(0, last), world.submit(0, last, extra)
        world.release(before)
        while world.ready or world.saves:
            world.save() if world.saves else world.run_on_card() if on_card else world.run("a")
        world.release(side)
    gc.collect()
    assert len(inputs) <= 22 and world.read(last) == 100


def test_a_draining_node_loses_nothing():
    world = World("a")
    early, late = world.submit(1, retries=0), world.submit(2, retries=0)
    world.run("a")
    world.tell(g.NodeDraining("a"))
    world.run("a")
    assert not world.graph.is_idle
    world.finish("a")
    world.kill("a")
    assert (world.read(early), world.read(late), world.runs) == (1, 2, [1, 2])


def test_a_chain_on_a_card_is_downloaded_only_at_its_end():
    world = World("a", spare_bytes=100 * MB)
    last = world.submit(1, given(8 * MB))
    for _ in range(99):
        before, last = last, world.submit(1, last)
        world.release(before)
    while world.ready:
        world.run_on_card(count=7)
    assert world.downloads == 0
    assert not world.saves and len(world.runs) == 100
    world.tell(g.CardClosing(None))
    assert [save.value for save in world.saves] == [last] and world.read(last) == 101


@pytest.mark.parametrize("spare_mb, most_kept", [(20, 22), (1000, 66)])
@pytest.mark.parametrize("on_card", [False, True])
def test_a_chain_keeps_no_more_inputs_than_there_is_room_for(on_card, spare_mb, most_kept):
    world, inputs, saves = World("a", spare_bytes=spare_mb * MB), weakref.WeakSet(), 0
    last = world.submit(0)
    for _ in range(100):
        inputs.add(extra := given(MB))
        before, last = last, world.submit(0, last, extra)
        world.release(before)
        world.run_on_card() if on_card else world.run("a")
        while world.saves:
            saves += 1
            world.save()
    gc.collect()
    assert len(inputs) <= most_kept and saves <= 220 / most_kept
    world.kill_card() if on_card else world.kill("a")
    assert world.read(last) == 100 and len(world.runs) <= 101 + most_kept


@pytest.mark.parametrize("seed", range(300))
def test_generated_histories_give_the_serial_answers(seed):
    draw, world, expected, doomed = (
        random.Random(seed),
        World("a", "b", "c", spare_bytes=seed % 3 * 20 * MB),
        {},
        set(),
    )
    retries, ancestors = draw.choice([0, 1, 99, 99]), {}
    for number in range(150):
        action, node = draw.random(), draw.choice(world.nodes)
        place = draw.randrange(len(world.ready)) if world.ready else None
        if action < 0.3:
            inputs = set(draw.sample(list(expected), min(len(expected), draw.randint(0, 3))))
            extra = [given(8 * MB)] * (draw.random() < 0.2)
            task = world.submit(number, *sorted(inputs, key=lambda v: v.name), *extra, retries=retries)
            expected[task] = number + sum(expected[value] for value in inputs) + len(extra)
            ancestors[task] = {task}.union(*map(ancestors.get, inputs))
            doomed |= {task} if doomed & inputs else set()
        elif action < 0.5 and place is not None and seed % 2:
            world.run_on_card(place, draw.randint(1, 4))
        elif action < 0.52:
            draw.choice([world.kill_card, lambda: world.tell(g.CardClosing(world.card))])()
        elif action < 0.7 and place is not None:
            world.run(node, place, large=draw.random() < 0.8)
        elif action < 0.74 and place is not None:
            world.tell(g.Faulted(world.ready.pop(place), "of a test"))
        elif action < 0.75 and place is not None and world.ready[place] not in world.published:
            if world.ready[place] in expected:
                failing = world.ready.pop(place)
                world.tell(g.Failed(failing, ValueError(failing)))
                doomed |= {task for task, found in world.published.items() if isinstance(found, ValueError)}
        elif action < 0.85 and world.published:
            world.release(
                task := draw.choice([*(t for t in expected if t in world.published), None]) or Value()
            )
            expected.pop(task, None)
        elif action < 0.92 and world.saves:
            world.save()
        elif action < 0.94:
            world.tell(g.NodeLost(node, False) if node != "home" else g.NodeUp(node))
            world.tell(g.NodeUp(node))
        elif action < 0.96 and node != "home":
            world.tell(g.NodeDraining(node))
        elif action > 0.97 and node != "home":
            world.kill(node)
            world.nodes.append(f"n{number}")
            world.tell(g.NodeUp(f"n{number}"))
    world.finish("home")
    world.tell(g.LastChance(list(expected)))
    world.finish("home")
    assert all(Graph.is_readable(task) or task.job is None for task in expected)
    for task, right in expected.items():
        found = world.read(task)
        inherited = isinstance(found, ValueError) and found.args[0] in ancestors[task]
        assert found == right or inherited or (isinstance(found, TaskLostError) and retries < 99)
        assert isinstance(found, Exception) or task not in doomed
    assert world.graph.is_idle and (retries or len(set(world.runs)) == len(world.runs))
    for task in expected:
        world.release(task)
    assert world.graph._spare_bytes == pytest.approx(seed % 3 * 20 * MB, abs=1)
