# On Linux, PyPI's torch brings its own CUDA libraries: `docker run --gpus all` is all that a GPU needs.
FROM python:3.14-slim

COPY pyproject.toml README.md LICENSE /src/
COPY kdtool /src/kdtool
COPY recipes /src/recipes
RUN pip install --no-cache-dir /src && rm -r /src

# The folders are open to all, so that `--user "$(id -u)"` works too.
RUN useradd --uid 1000 kdtool && install -d -m 1777 /cache /workspace
ENV HOME=/cache USER=kdtool
USER kdtool
WORKDIR /workspace
ENTRYPOINT ["kdtool"]
CMD ["--help"]
