"""Rows of metrics, one for a step, in metrics.jsonl and for TensorBoard."""

from __future__ import annotations

import json
import math
import os
import struct
import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from .clock import Progress
from .files import Record, atomic_file
from .process import warn_once
from .tracking import Tracker
from .vocabulary import Metrics


def as_line(row: Record) -> bytes:
    return json.dumps(row).encode() + b"\n"


def rewind_metrics(path: Path, step: int) -> Record:
    """Drop the rows of steps that will be taken again, and damaged ones. Returns the last left."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    last_row = {}
    with atomic_file(path) as kept:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                is_kept = row["step"] <= step
            except (ValueError, LookupError, TypeError, RecursionError):
                warn_once(f"Line {number} of metrics.jsonl is damaged, and is left out.")
                continue
            if is_kept:
                kept.write(as_line(row))
                last_row = row
    return last_row


def append_event(path: Path, event: Event) -> None:
    """tensorboardX's own writer keeps its file open, and syncs the disk at every flush."""
    content = event.SerializeToString()
    length = struct.pack("<Q", len(content))
    with path.open("ab") as file:
        for field in (length, content):
            file.write(field + struct.pack("<I", masked_crc32c(field)))


class MetricsLogger:
    """It keeps no file open, so that hundreds of seeds can share a process."""

    def __init__(self, folder: Path, step: int, tracker: Tracker | None = None) -> None:
        self.path = folder / "metrics.jsonl"
        self.last_row = rewind_metrics(self.path, step)
        self.tracker = tracker
        self.events = folder / f"events.out.tfevents.{time.time_ns()}"
        append_event(self.events, Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = Event(step=step + 1, session_log={"status": SessionLog.START})
        append_event(self.events, restart)  # TensorBoard then drops what came after this step.

    def log(self, progress: Progress, metrics: Metrics, video: Path | None = None) -> None:
        """Metrics for a step that has a row already are added to that."""
        finite = {key: float(value) for key, value in metrics.items() if math.isfinite(value)}
        row = {"step": progress.step, "time": round(progress.seconds, 3)} | finite
        with self.path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            if self.last_row.get("step") == progress.step:
                row = self.last_row | finite
                file.seek(-len(as_line(self.last_row)), os.SEEK_END)
            file.write(as_line(row))
            file.truncate()
        self.last_row = row

        values = [{"tag": key, "simple_value": value} for key, value in finite.items()]
        event = Event(wall_time=time.time(), step=progress.step, summary={"value": values})
        append_event(self.events, event)
        if self.tracker:
            self.tracker.log(row, video)

    def close(self, exit_status: int) -> None:
        if self.tracker:
            self.tracker.close(exit_status)
