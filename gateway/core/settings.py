"""The config and paths as the services see them, without any means to authorize a call."""

from collections.abc import Iterable

from gateway.core.config import Config
from gateway.core.policy import PathPolicy
from gateway.system import installation
from gateway.system.paths import Paths
from gateway.system.programs import Programs
from gateway.system.recorded_targets import RecordedTargets
from gateway.system.writable_places import WritablePlaces


class Settings:
    """The config in force, and what follows from it. A reload changes it in place."""

    def __init__(
        self,
        config: Config,
        paths: Paths,
        more_own_places: Iterable[str] = (),
        *,
        by_systemd: bool = False,
    ) -> None:
        self.paths, self.by_systemd = paths, by_systemd
        self._own_places = (*paths.own, *more_own_places)
        self.writable = WritablePlaces(paths.writable_places)
        self.writable.suspect([str(paths.cache)])  # It holds the sandboxes' homes.
        self.targets = RecordedTargets(paths.recorded_targets, self.writable)
        self.programs = Programs(self.writable)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        self.policy = PathPolicy(config.protected, self._own_places, installation.protected_paths())
