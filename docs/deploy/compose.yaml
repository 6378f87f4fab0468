# One proxy in front of two llama.cpp replicas. Not yet run under a Docker engine; see ../fleet.md.
name: rekindle

x-engine: &engine
  image: ${LLAMA_IMAGE:?name an image whose entry point is llama-server}
  # The proxy's user: both sides read and write the hand-over files, which are 0600.
  user: "1000:1000"
  restart: unless-stopped
  command: [-m, /model.gguf, --host, 0.0.0.0, --port, "8000", --slot-save-path, /slots]

x-model: &model
  type: bind
  source: ${MODEL:?give the path of a GGUF file}
  target: /model.gguf
  read_only: true

# KV passes through these on its way to and from an engine. Each must hold a few of the longest context.
x-slots: &slots
  driver_opts: {type: tmpfs, device: tmpfs, o: "size=8g,uid=1000,gid=1000,mode=0700"}

services:
  proxy:
    build: {context: ../.., dockerfile: docs/deploy/Dockerfile}
    restart: unless-stopped
    ports: ["127.0.0.1:8080:8080"]
    environment:
      TEAM_KEY: ${TEAM_KEY:?choose a key for clients}
      ADMIN_KEY: ${ADMIN_KEY:?choose a key for the admin}
    volumes:
      - ./config:/etc/rekindle:ro
      - cache:/var/cache/rekindle
      - slots-1:/slots/1
      - slots-2:/slots/2
      - *model
    # The proxy stops first, and finishes its streams and saves while the engines still run.
    depends_on: [engine-1, engine-2]
    stop_grace_period: 2m

  engine-1:
    <<: *engine
    volumes: [*model, "slots-1:/slots"]

  engine-2:
    <<: *engine
    volumes: [*model, "slots-2:/slots"]

volumes:
  cache:
  slots-1: *slots
  slots-2: *slots
