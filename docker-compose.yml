# docker compose up                      the analyzer and a simulated microscope; the log has the dashboard's link
# docker compose --profile cluster up    with a Dask scheduler and workers too
#
# Each service's options are in services/. docs/deployment.md has the rest.

x-streamloc: &streamloc
  image: streamloc
  pull_policy: never # a registry's image of this name would be someone else's
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Dask runs the code of whoever reaches it, so it lives on the analyzer's loopback, where nothing else can.
x-dask: &dask
  <<: *streamloc
  profiles: [cluster]
  network_mode: service:analyzer
  restart: unless-stopped

services:
  keys:
    <<: *streamloc
    extends: {file: services/keys.yml, service: keys}
    # Only this service builds the image: concurrent builds of one tag conflict. Every other one depends on it.
    build:
      context: .
      dockerfile: services/Dockerfile
    network_mode: none
    volumes: ["keys:/data/keys", "microscope:/data/microscope"]

  analyzer:
    <<: *streamloc
    extends: {file: services/analyzer.yml, service: analyzer}
    hostname: localhost # for the link that it prints
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:5555:5555"]
    volumes: ["runs:/data/runs", "keys:/data/keys", "kernels:/data/kernels"]
    depends_on:
      keys: {condition: service_completed_successfully}
    restart: unless-stopped
    stop_grace_period: 1m # to analyze the frames that have arrived
    healthcheck:
      test: # it sends no token, so it need not verify the certificate
        - CMD
        - python
        - -c
        - >-
          import ssl, urllib.request as web;
          web.urlopen('https://127.0.0.1:8000/healthz', timeout=4, context=ssl._create_unverified_context())
      interval: 5s
      start_period: 5m # the first start compiles

  microscope:
    <<: *streamloc
    extends: {file: services/microscope.yml, service: microscope}
    volumes: ["microscope:/data/microscope:ro", "kernels:/data/kernels"]
    depends_on:
      analyzer: {condition: service_healthy}

  scheduler:
    <<: *dask
    extends: {file: services/scheduler.yml, service: scheduler}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8787/health', timeout=4)"]
      interval: 5s
      start_period: 30s

  workers:
    <<: *dask
    extends: {file: services/workers.yml, service: workers}
    volumes: ["kernels:/data/kernels"]
    depends_on:
      scheduler: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8790/health', timeout=4)"]
      interval: 5s
      start_period: 30s

volumes:
  runs:
  keys:
  microscope:
  kernels:
