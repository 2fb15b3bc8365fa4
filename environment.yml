# botpot with a PostgreSQL server, for an account with no root. From the checkout:
#   micromamba create -f environment.yml && micromamba activate botpot
name: botpot
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - postgresql
  - pip
  - pip:
      - .
