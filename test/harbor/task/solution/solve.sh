#!/bin/bash
set -eu

sum=0
while read -r number; do sum=$((sum + number)); done <"$NUMBERS"
echo "$sum" >sum.txt
