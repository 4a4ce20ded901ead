# `make programs` puts the static programs in target/programs/ARCH; `make image` runs both steps.
FROM scratch
ARG TARGETARCH
COPY target/programs/${TARGETARCH}/understudy-operator target/programs/${TARGETARCH}/understudy-sidecar target/programs/${TARGETARCH}/supervisor /
USER 65532:65532
ENTRYPOINT ["/understudy-operator"]
