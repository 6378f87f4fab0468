version: "2"

run:
  build-tags: [e2e]
  relative-path-mode: gomod
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - durationcheck
    - errorlint
    - makezero
    - nilnesserr
  settings:
    errorlint:
      errorf: false
  exclusions:
    presets: [std-error-handling] # Close, Flush, Remove and printing
    rules:
      - path: _test\.go
        linters: [bodyclose]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
