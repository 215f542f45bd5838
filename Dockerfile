# One image for every service and command: `docker run IMAGE serve policy`.
FROM python:3.15-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY libs libs
COPY services services
COPY examples examples
# py-rattler is needed only by `tocsin up`, which the image does not run.
RUN python -m venv /opt/tocsin \
    && /opt/tocsin/bin/pip install --no-cache-dir --only-binary=:all: -c constraints.txt . \
    && /opt/tocsin/bin/pip uninstall --yes py-rattler pip

FROM python:3.15-slim
COPY --from=build /opt/tocsin /opt/tocsin
ENV PATH=/opt/tocsin/bin:$PATH PYTHONUNBUFFERED=1 TOCSIN_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8700
ENTRYPOINT ["tocsin"]
CMD ["--help"]
