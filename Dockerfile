FROM python:3.11-slim

# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY hpo /src/hpo
COPY trainers /src/trainers
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[server]'

# A named volume mounted on /artifacts takes this owner.
RUN useradd --create-home --uid 1000 hpo && install -d -o hpo /artifacts
USER hpo
WORKDIR /home/hpo
CMD ["hpo", "worker"]
