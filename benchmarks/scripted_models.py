"""Times small models with loops and branches, as users write them for `torch.jit.script`, on one thread.

A repeated input meets only sizes that are already bound, and new inputs mostly do not.
"""

from __future__ import annotations

import argparse
import io
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from operators import best_time
from torch import Tensor, nn

import tallow

WIDTH, WORDS = 64, 500


class Stretch(nn.Module):
    """Writes slices of changing length, as a speech model's length regulator does."""

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        rows = []
        for b in range(tokens.size(0)):
            row, at = torch.zeros(160, 8), 0
            for t in range(tokens.size(1)):
                n = int(lengths[b, t])
                row[at : at + n] = tokens[b, t]
                at += n
            rows.append(row)
        return torch.stack(rows)


class Repeats(nn.Module):
    """The same, by a list of tensors that differ in length."""

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        parts = []
        for t in range(tokens.size(0)):
            parts.append(tokens[t].unsqueeze(0).repeat(int(lengths[t]), 1))
        return torch.cat(parts)


class SegmentMeans(nn.Module):
    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        means = []
        for at in range(ends.size(0) - 1):
            means.append(x[int(ends[at]) : int(ends[at + 1])].mean(0))
        return torch.stack(means)


class Windows(nn.Module):
    """Slices of one length, at places that data gives."""

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        total = torch.zeros(16, x.size(1))
        for at in range(starts.size(0)):
            start = int(starts[at])
            total = total + x[start : start + 16]
        return total


class OverlapAdd(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        signal = torch.zeros(frames.size(0) * 64 + 192)
        for at in range(frames.size(0)):
            signal[at * 64 : at * 64 + 256] += frames[at]
        return signal


class Cell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.gates, self.mix = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        keep, new = self.gates(torch.cat([x, state], 1)).chunk(2, 1)
        return torch.sigmoid(keep) * state + torch.tanh(3 * new)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = Cell()


class Recurrence(Decoder):
    def forward(self, x: Tensor) -> Tensor:
        state, states = torch.zeros(x.size(1), x.size(2)), []
        for at in range(x.size(0)):
            state = self.cell(x[at], state)
            states.append(state)
        return torch.stack(states)


class Greedy(Decoder):
    """Its tokens grow by `cat`, and it stops at an end token."""

    def forward(self, state: Tensor) -> Tensor:
        tokens, count = torch.ones(1, 1, dtype=torch.long), 0
        while count < 50 and bool(tokens[0, -1] != 0):
            count += 1
            state = self.cell(self.cell.embed(tokens[:, -1]), state)
            tokens = torch.cat([tokens, self.cell.out(state).argmax(1, keepdim=True)], 1)
        return tokens


class GreedyWithCache(Decoder):
    """Attends to keys that grow on every trip."""

    def forward(self, keys: Tensor, count: Tensor) -> Tensor:
        token, tokens = torch.ones(1, dtype=torch.long), []
        for _ in range(int(count)):
            x = self.cell.embed(token)
            keys = torch.cat([keys, self.cell.mix(x)])
            token = self.cell.out(x + torch.softmax(x @ keys.t(), 1) @ keys).argmax(1)
            tokens.append(token)
        return torch.cat(tokens)


class Beams(Decoder):
    def forward(self, state: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        tokens, scores = torch.ones(4, 1, dtype=torch.long), torch.zeros(4)
        for _ in range(int(count)):
            state = self.cell(self.cell.embed(tokens[:, -1]), state)
            scores, best = (scores.unsqueeze(1) + self.cell.out(state).log_softmax(1)).view(-1).topk(4)
            beams = torch.div(best, 500, rounding_mode="floor")
            tokens, state = torch.cat([tokens[beams], (best % 500).unsqueeze(1)], 1), state[beams]
        return tokens, scores


class Transducer(Decoder):
    """Appends a token only where it is not a blank."""

    def forward(self, frames: Tensor) -> Tensor:
        state, tokens = torch.zeros(1, frames.size(1)), [torch.ones(1, dtype=torch.long)]
        for at in range(frames.size(0)):
            token = self.cell.out(torch.tanh(frames[at] + state)).argmax(1)
            if bool(token > 300):
                state = self.cell(self.cell.embed(token), state)
                tokens.append(token)
        return torch.cat(tokens)


class Viterbi(nn.Module):
    def forward(self, emissions: Tensor, transitions: Tensor) -> Tensor:
        score, history = emissions[0], []
        for at in range(1, emissions.size(0)):
            score, best = (score.unsqueeze(1) + transitions + emissions[at]).max(0)
            history.append(best)
        tag = score.argmax(0)
        path = [tag]
        for at in range(len(history)):
            tag = history[len(history) - 1 - at][tag]
            path.append(tag)
        return torch.stack(path).flip(0)


class Sinkhorn(nn.Module):
    """Runs until it converges."""

    def forward(self, cost: Tensor) -> Tensor:
        plan, error = torch.exp(-3 * cost), torch.tensor(1.0)
        while bool(error > 1e-3):
            plan = plan / plan.sum(1, keepdim=True)
            sums = plan.sum(0, keepdim=True)
            plan, error = plan / sums, (sums - 1).abs().max()
        return plan


class Suppression(nn.Module):
    """Non-maximum suppression by hand: the candidates shrink on every trip."""

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        order, kept = scores.argsort(descending=True), []
        areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        while order.numel() > 0:
            best, order = order[0], order[1:]
            kept.append(best)
            low = torch.max(boxes[order, :2], boxes[best, :2])
            sides = (torch.min(boxes[order, 2:], boxes[best, 2:]) - low).clamp(min=0)
            shared = sides[:, 0] * sides[:, 1]
            order = order[shared / (areas[order] + areas[best] - shared) <= 0.3]
        return torch.stack(kept)


class Detections(nn.Module):
    """Each class's best boxes over a threshold."""

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        found = []
        for label in range(scores.size(1)):
            column = scores[:, label]
            is_sure = column > 0.95
            sure, theirs = column[is_sure], boxes[is_sure]
            if sure.size(0) > 0:
                order = sure.argsort(descending=True)[:20]
                found.append(torch.cat([theirs[order], sure[order].unsqueeze(1)], 1))
        return torch.cat(found)


class Filter(nn.Module):
    """A detector's last steps, without a loop."""

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows[rows[:, 4] > 0.9]
        scores, labels = (rows[:, 5:] * rows[:, 4:5]).max(1, keepdim=True)
        boxes = torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
        found = torch.cat([boxes, scores, labels.float()], 1)[scores.view(-1) > 0.92]
        return found[found[:, 4].argsort(descending=True)[:100]]


class Experts(nn.Module):
    """Each expert takes the tokens that chose it."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, 8)
        self.experts = nn.ModuleList([nn.Linear(WIDTH, WIDTH) for _ in range(8)])

    def forward(self, x: Tensor) -> Tensor:
        choices, y = self.router(x).argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = torch.nonzero(choices == number).squeeze(1)
            y[rows] = torch.relu(expert(x[rows]))
        return y


class ByShape(Decoder):
    def forward(self, x: Tensor) -> Tensor:
        if x.size(0) > 32:
            x = x[:32]
        elif x.size(0) % 8 != 0:
            x = torch.cat([x, torch.zeros(8 - x.size(0) % 8, x.size(1))])
        return self.cell.mix(x)


def exported(module: nn.Module, arrays: list[np.ndarray]) -> bytes:
    names, file = [f"x{at}" for at in range(len(arrays))], io.BytesIO()
    axes = {name: {0: f"{name}_rows"} for name, array in zip(names, arrays, strict=True) if array.ndim}
    with warnings.catch_warnings(action="ignore"):
        script, examples = torch.jit.script(module.eval()), tuple(map(torch.tensor, arrays))
        torch.onnx.export(script, examples, file, dynamo=False, input_names=names, dynamic_axes=axes)
    return file.getvalue()


def models(feeds: int) -> Iterator[tuple[str, Callable[[], bytes], list[dict[str, np.ndarray]]]]:
    """Each one's name, its exporter, and that many different feeds of one shape."""
    random = np.random.default_rng(0)

    def noise(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    def shares(*shape: int) -> np.ndarray:
        return random.random(shape, np.float32)

    def boxes(count: int) -> np.ndarray:
        corners = 300 * shares(count, 2)
        return np.hstack([corners, corners + 40 + 80 * shares(count, 2)])

    makers: dict[type[nn.Module], Callable[[], list[Any]]] = {
        Stretch: lambda: [noise(4, 40, 8), random.integers(0, 5, (4, 40))],
        Repeats: lambda: [noise(100, WIDTH), random.integers(1, 9, 100)],
        SegmentMeans: lambda: [noise(1000, WIDTH), random.integers(1, 10, 100).cumsum()],
        Windows: lambda: [noise(1000, WIDTH), random.integers(0, 980, 100)],
        OverlapAdd: lambda: [noise(100, 256)],
        Recurrence: lambda: [noise(100, 2, WIDTH)],
        Greedy: lambda: [noise(1, WIDTH)],
        GreedyWithCache: lambda: [noise(10, WIDTH), np.array(50)],
        Beams: lambda: [noise(4, WIDTH), np.array(30)],
        Transducer: lambda: [noise(100, WIDTH)],
        Viterbi: lambda: [noise(100, 12), noise(12, 12)],
        Sinkhorn: lambda: [noise(32, 32)],
        Suppression: lambda: [boxes(300), shares(300)],
        Detections: lambda: [boxes(1000), shares(1000, 20)],
        Filter: lambda: [shares(8400, 85)],
        Experts: lambda: [noise(64, WIDTH)],
        ByShape: lambda: [noise(21, WIDTH)],
    }
    for kind, make in makers.items():
        torch.manual_seed(0)
        module, inputs = kind(), [make() for _ in range(feeds)]
        named = [{f"x{at}": array for at, array in enumerate(arrays)} for arrays in inputs]
        yield kind.__name__, lambda module=module, first=inputs[0]: exported(module, first), named


def _times(run: Callable[[Any], Any], feeds: list[Any], seconds: float) -> tuple[float, float]:
    """The best on a repeated input, and the median on the others."""
    repeated, laps = best_time(partial(run, feeds[0]), seconds), []
    for each in feeds[1:]:
        began = time.perf_counter()
        run(each)
        laps.append(time.perf_counter() - began)
    return repeated, statistics.median(laps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="picks models by name")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each runtime, on the repeated input")
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    print("| Model | tallow, ms | onnxruntime, ms | Speedup | On new inputs |\n|---|--:|--:|--:|--:|")
    for name, export, feeds in models(12):
        if not re.search(arguments.pattern, name):
            continue
        model = tallow.load(data := export(), "cpu", threads=1)
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        ours, ours_new = _times(model.run, feeds, arguments.seconds)
        theirs, theirs_new = _times(partial(session.run, None), feeds, arguments.seconds)
        for each in feeds:
            for got, wanted in zip(model.run(each).values(), session.run(None, each), strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-3, strict=True)
        times = f"{ours * 1e3:.3g} | {theirs * 1e3:.3g}"
        print(f"| {name} | {times} | {theirs / ours:.2f} | {theirs_new / ours_new:.2f} |")


if __name__ == "__main__":
    main()
