"""Read the settings and checkpoints of earlier releases, so that they act as they did."""

from __future__ import annotations

import numpy as np

from ..files import Record

# As a file's LEGACY is for its own settings.
PLUGIN_LEGACY = {
    "legacy_spaces": True,
    "action_masks": False,
    "cells_as_categories": False,
    "spaces_version": 1,
}
# The step budgets of the first release's presets. It did not note whether the user chose one.
FIRST_PRESET_BUDGETS = {60e3, 200e3, 300e3, 650e3, 900e3, 1e6, 2.1e6, 8e6, 10e6, 100e6}


def upgrade_settings(config: Record) -> Record:
    """Add the values that a stored run's settings lack, and that give its behaviour."""
    settings = config["settings"]
    if "needs_jitrl" in config:  # It is from 0.2.0 or later, and may have had no plug-ins.
        return settings
    settings = PLUGIN_LEGACY | settings
    if settings.get("steps_given") is None:
        is_preset = settings.get("total_timesteps") in FIRST_PRESET_BUDGETS
        settings["steps_given"] = bool(settings.get("time_budget")) or not is_preset
    return settings


def upgrade_arrays(arrays: Record) -> Record:
    """Bring the running statistics in a checkpoint of the first two releases up to date."""
    arrays = dict(arrays)
    for name in [name for name in arrays if name.endswith("/variance")]:
        moments = name.removesuffix("/variance")
        if f"{moments}/resolution" in arrays or moments.endswith("/rounded_off"):
            continue
        if "probe/actions" not in arrays:  # The first release had none, and added this at each use.
            arrays[name] = arrays[name] + 1e-8
        arrays[f"{moments}/resolution"] = np.zeros((), "float32")
        for part in ("mean", "variance", "samples"):
            if f"{moments}/{part}" in arrays:
                arrays[f"{moments}/rounded_off/{part}"] = np.zeros_like(arrays[f"{moments}/{part}"])
    return arrays
