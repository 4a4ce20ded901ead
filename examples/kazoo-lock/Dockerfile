FROM python:3-slim
RUN pip install --no-cache-dir kazoo==2.11.0
COPY lock.py /lock.py
