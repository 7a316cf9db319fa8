#!/bin/bash

# The sum is right only if ENV, COPY, RUN and WORKDIR all took effect.
if [ "$(cat /app/sum.txt)" = 142 ]; then reward=1; else reward=0; fi
echo "$reward" >/logs/verifier/reward.txt
