"""Builds the settings of `zsvc features`."""

from collections.abc import Mapping
from typing import Any

from zsvc.settings.load import build_settings, load_settings
from zsvc.settings.training import FeatureSettings, get_feature_defaults


def load_feature_settings(values: Mapping[str, Any]) -> FeatureSettings:
    """Validate `values`. Unlike `load_settings`, it takes no encoder or frame sampling from a captioning preset."""
    preset = load_settings(values.get("preset")).preset  # validates and normalizes the name
    return build_settings(
        FeatureSettings, {**get_feature_defaults(preset), **values, "preset": preset, "checkpoint": None}
    )
