# The finite elements and what they link against come from conda-forge.
# The rest is listed in pyproject.toml.
name: insonify
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14 # Ray has no build for 3.15 yet
  - pip
  - fenics-dolfinx=0.11
  - mpich
  - numpy>=2.5,<3
  - scipy>=1.18,<2
  - scikit-sparse>=0.5
  # gmsh's wheel links against these.
  - libglu
  - libgl
  - xorg-libxcursor
  - xorg-libxinerama
  - xorg-libxft
