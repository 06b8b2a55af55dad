# A stage of its own, so that an edit elsewhere in pyproject.toml does not install the dependencies again.
FROM python:3.11-slim AS requirements
COPY pyproject.toml .
RUN python -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['server'], sep='\n')" > /requirements.txt


FROM python:3.11-slim

# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*

# A named volume mounted on /artifacts takes this owner.
RUN useradd --create-home --uid 1000 hpo && install -d -o hpo /artifacts

# PyTorch's build: cpu, cu126 or cu130. Only PyTorch itself comes from its index, which lacks our other versions.
ARG TORCH=cpu
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt --no-deps \
    --index-url "https://download.pytorch.org/whl/${TORCH}" torch

# XGBoost's build without CUDA is far smaller, but a mirror may lack it. The usual build then comes in the next step.
COPY deploy/xgboost-cpu /src/xgboost-cpu
RUN if [ "${TORCH}" = cpu ]; then \
        pip install --no-cache-dir --constraint /src/constraints.txt /src/xgboost-cpu \
        || echo "xgboost-cpu is not available, so the image gets the larger xgboost."; \
    fi

# NCCL comes with XGBoost's usual build, which needs it only to train on several GPUs at once.
COPY --from=requirements /requirements.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt --requirement /src/requirements.txt \
    && if [ "${TORCH}" = cpu ]; then pip uninstall --yes nvidia-nccl-cu12; fi

COPY deploy/as-folder-owner /usr/local/bin/
COPY pyproject.toml README.md /src/
COPY hpo /src/hpo
COPY trainers /src/trainers
RUN pip install --no-cache-dir --no-deps /src && chmod 755 /usr/local/bin/as-folder-owner

USER hpo
WORKDIR /home/hpo
CMD ["hpo", "worker"]
