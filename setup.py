"""What goes into a built package. Its metadata and dependencies are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["aptos", "aptos.*"]),
    # An installed package needs nothing from the checkout: logging set-up, presets and templates travel with it.
    package_data={"aptos": ["py.typed", "**/*.pyi", "**/*.yml", "**/*.j2", "**/*.css", "**/*.js"]},
)
