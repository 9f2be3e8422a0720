# For conda users: conda env create -f environment.yml && conda activate aptos
# The dependencies themselves are listed once, in pyproject.toml.
name: aptos
channels: [conda-forge]
dependencies:
  - python>=3.11,<3.14
  - pip
  - pip:
      - -e .[dev]
