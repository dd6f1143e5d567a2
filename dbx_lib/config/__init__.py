"""YAML to validated dataclasses, and back."""
