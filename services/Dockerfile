FROM python:3.14-slim

COPY pyproject.toml README.md /source/
COPY streamloc /source/streamloc
COPY web /source/web
RUN pip install --no-cache-dir "/source[dask]" && rm -r /source

# A new volume takes the owner of the directory that it covers.
RUN useradd --uid 10001 --create-home streamloc \
    && install -d -o streamloc -m 700 /data /data/runs /data/keys /data/microscope /data/kernels
USER 10001
WORKDIR /data
ENV NUMBA_CACHE_DIR=/data/kernels

CMD ["streamloc", "--help"]
