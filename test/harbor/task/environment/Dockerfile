FROM tasks/base:1

ENV NUMBERS=/data/numbers.txt
COPY numbers.txt /data/
RUN echo 100 >>"$NUMBERS"
WORKDIR /app
