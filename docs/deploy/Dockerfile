# The proxy alone; engines run in containers of their own. Not yet run under a Docker engine.
# From the repository's root: docker build -f docs/deploy/Dockerfile -t rekindle .
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/rekindle ./cmd/rekindle && mkdir /out/cache

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/rekindle /usr/local/bin/rekindle
# A new volume takes its owner from this folder.
COPY --from=build --chown=1000:1000 /out/cache /var/cache/rekindle
USER 1000:1000
ENV PATH=/usr/local/bin REKINDLE_STORE=/var/cache/rekindle
# Commands read config.toml from the working directory.
WORKDIR /etc/rekindle
VOLUME /var/cache/rekindle
EXPOSE 8080
ENTRYPOINT ["rekindle"]
CMD ["serve"]
