"""Import MetaDrive for use without a display, and without its 3D models."""

import contextlib
import io
import logging

# Given no handler, MetaDrive would add one that prints every library's notes, JAX's among them.
logging.root.addHandler(placeholder := logging.NullHandler())
try:
    with contextlib.redirect_stdout(io.StringIO()):  # pygame's greeting
        from metadrive.engine.base_engine import BaseEngine
        from metadrive.envs import MetaDriveEnv, ScenarioEnv
        from metadrive.policy.idm_policy import IDMPolicy
        from metadrive.scenario import utils as datasets
except ImportError as error:
    raise ImportError(
        f'Driving needs MetaDrive: {error}. On Python 3.11, run pip install ".[driving]", and on '
        "Debian also install libgl1 and libglib2.0-0"
    ) from error
finally:
    logging.root.removeHandler(placeholder)

# Every engine would download the models, though physics, lidar and top-down pictures need none.
# No setting turns that off, and this is not a supported interface: hence the pinned version.
BaseEngine.try_pull_asset = staticmethod(lambda: None)

__all__ = ["IDMPolicy", "MetaDriveEnv", "ScenarioEnv", "datasets"]
