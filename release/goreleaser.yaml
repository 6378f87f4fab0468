# What `make dist` writes. dist.sh runs this as a snapshot, which needs no tag or remote.
version: 2
project_name: rekindle
dist: dist/work

snapshot:
  version_template: "{{ .Env.VERSION }}"

builds:
  - main: ./cmd/rekindle
    env: [CGO_ENABLED=0]
    goos: [linux, darwin]
    goarch: [amd64, arm64]
    ldflags: "-s -X main.commit={{ .Env.COMMIT }}"
    hooks:
      post:
        - cmd: '"{{ .Env.PYTHON }}" -m hatchling build -t wheel -d dist/work'
          env: ["GOOS={{ .Os }}", "GOARCH={{ .Arch }}"]

archives:
  - wrap_in_directory: true
    files:
      - LICENSE
      - README.md
      - config.toml
      - docs
      - { src: release/rekindle.service, strip_parent: true }

nfpms:
  - formats: [deb]
    file_name_template: "{{ .ConventionalFileName }}"
    description: OpenAI-compatible proxy that keeps an LLM server's KV cache across restarts
    maintainer: The rekindle project
    license: Apache-2.0
    section: net
    recommends: [ca-certificates] # for an engine or a bucket behind HTTPS
    contents:
      - { src: release/rekindle.service, dst: /usr/lib/systemd/user/rekindle.service }
      - { src: config.toml, dst: /usr/share/rekindle/config.toml }
      - { src: LICENSE, dst: /usr/share/doc/rekindle/copyright }

checksum:
  name_template: SHA256SUMS
  extra_files:
    - glob: dist/work/*.whl
