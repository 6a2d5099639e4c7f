"""A batch whose features know their roles."""

from collections.abc import Mapping

import tensorflow as tf

from keras_collators.features import roles, table
from keras_collators.features.roles import Reading
from keras_collators.features.structs import Paths
from keras_collators.features.table import Role
from keras_collators.ops.rows import Feature, Size


class Batch(dict[str, Feature]):
    """What a collator's hooks get: a dict of features.

    Attributes:
        readings: What each feature is taken for.
        longest: The length of the longest row as it came, with any padding that it had.
        paths: The features that are fields of a struct.
    """

    def __init__(self, features: Mapping[str, Feature], readings: Mapping[str, Reading]) -> None:
        super().__init__(features)
        self.readings = dict(readings)
        self.longest: Size | None = None
        self.paths: Paths = {}

    @property
    def tokens(self) -> dict[str, Feature]:
        """The features with a value for each token, `input_ids` among them."""
        return self.having("token")

    @property
    def real(self) -> tf.Tensor:
        """Which cells of a padded batch hold a token."""
        return tf.not_equal(self["attention_mask"], 0)

    def role(self, name: str) -> Role | None:
        """A feature's role, or None if the batch has no such feature."""
        return self.readings[name].role if name in self.readings else None

    def having(self, role: Role) -> dict[str, Feature]:
        return {name: value for name, value in self.items() if self.role(name) == role}

    def put(self, name: str, feature: Feature, reading: Reading) -> None:
        self[name], self.readings[name] = feature, reading

    def take(self, name: str) -> Feature:
        """Removes a feature and returns it."""
        self.readings.pop(name, None)
        return self.pop(name)

    def rename(self, old: str, new: str) -> None:
        reading = self.readings[old]
        self.put(new, self.take(old), reading)

    def merge(
        self, owner: str, outputs: Mapping[str, Feature | None], written: Mapping[str, Reading]
    ) -> None:
        """Takes over what a hook returned. None removes a feature."""
        for name, feature in list(outputs.items()):
            if feature is None:
                self.pop(name, None)
            elif name in written and (feature is not self.get(name) or name not in self.readings):
                self.put(name, feature, written[name])
            else:
                self[name] = feature
        self.readings = {name: self._reading(owner, name) for name in self}

    def settled(self) -> dict[str, Feature]:
        """The features, each marked with its role where its name alone would not tell."""
        return {
            name: feature
            if name in table.KEYS
            and name not in table.VARYING_KEYS
            and self.readings[name] == Reading(table.KEYS[name].role)
            else roles.settle(name, feature, self.readings[name])
            for name, feature in self.items()
        }

    def _reading(self, owner: str, name: str) -> Reading:
        if name in self.readings:
            return self.readings[name]
        if name in table.KEYS:
            return Reading(table.KEYS[name].role)
        raise ValueError(
            f"{owner} made a feature `{name}` of no known role. Declare it in the class: "
            f'writes = {{"{name}": "token"}}, or another of {", ".join(table.ROLES)}.'
        )
