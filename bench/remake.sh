#!/usr/bin/env bash
# Remake the measured tables of docs/: bash bench/remake.sh [cpu] [speed] [gpu], or one function.
# It prints them. Finished runs stay in WORK, so the same command resumes. JOBS run side by side.
#   OFFICE_HOME  Office-Home, as domain/class/image    CUB     the parent of CUB_200_2011
#   PACS         PACS, with its official lists         VGG     CUB's VGG features, a .mat per class
#   TRAPS        camera traps, as species/burst/frame  SPLITS  xlsa17's att_splits.mat for CUB
#   BOXES        MegaDetector's JSON for the traps     PHOTOS  Photo-Art-50's photos
# DIN_FLAGS, COCOA_FLAGS and STEP_SIZES shorten the gpu part, to try it on a CPU.
# shellcheck disable=SC2086
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHON=${PYTHON:-$PWD/.venv/bin/python}
work=${WORK:-$PWD/runs/bench}
job_count=${JOBS:-1}
mkdir -p "$work"

run_bench() { "$PYTHON" -m "bench.$1" "${@:2}"; }

queue_run() { # TABLE ARGUMENT...
  printf '%q ' bash run.sh "${@:2}" --out "$work/$1"
  echo
}

run_queue() {
  local thread_count=$((($(getconf _NPROCESSORS_ONLN) + job_count - 1) / job_count))
  OMP_NUM_THREADS=$thread_count xargs -d '\n' -n 1 -P "$job_count" bash -c >&2
}

run_once() { # NAME COMMAND...
  [ -e "$work/$1.md" ] || { "${@:2}" >"$work/$1.part" && mv "$work/$1.part" "$work/$1.md"; }
  cat "$work/$1.md"
}

queue_din() { queue_run "$1" "$OFFICE_HOME" Clipart --recipe paper "${@:2}" ${DIN_FLAGS:-}; }
queue_cocoa() { queue_run "$@" --recipe paper ${COCOA_FLAGS:-}; }

cpu_din() {
  for target in Art Clipart Product "Real World"; do
    queue_run fast "$OFFICE_HOME" "$target" --device cpu --seed 0,1,2
  done | run_queue
  for flags in "--replay 0" "--method prototypes,finetune"; do
    queue_run fast "$OFFICE_HOME" all --device cpu $flags
  done | run_queue
  run_bench tables "$work/fast"
  for target in Art Clipart Product "Real World"; do run_bench tables "$work/fast" "$target"; done
}

cpu_cocoa() {
  for split in 0 1 2; do
    [ -e "$work/vgg$split" ] || run_bench prepare "$VGG" "$SPLITS" "$work/vgg$split" $split
    queue_run "vgg/$split" cub --data "$work/vgg$split" --device cpu --method cocoa --seed 0,1,2
  done | run_queue
  for split in 0 1 2; do run_bench tables "$work/vgg/$split"; done
}

cpu_photos() { run_once traps run_bench traps "$TRAPS" "$BOXES" "$PHOTOS"; }

cpu() { for part in din cocoa photos; do "cpu_$part"; done; }

speed() {
  bash run.sh speed "$PHOTOS" --only predict,start
  run_bench scale domainnet
}

gpu_step() { run_once step run_bench step "$OFFICE_HOME" ${STEP_SIZES:-}; }

gpu_din() {
  queue_din din --method din,finetune | run_queue
  run_bench tables "$work/din"
}

gpu_pacs() {
  for target in photo art_painting sketch cartoon; do
    queue_cocoa pacs pacs $target --data "$PACS" --method cocoa,agg
  done | run_queue
  run_bench tables "$work/pacs"
}

gpu_cub() {
  for target in fog snow motion_blur spatter pixelate; do
    queue_cocoa cub cub-c "$target" --data "$CUB" --method cocoa
  done | run_queue
  run_bench tables "$work/cub"
}

gpu_ablation() {
  {
    queue_din din --local-nets no
    queue_din din --domain-discriminator no --task-discriminator no
  } | run_queue
  run_bench tables "$work/din"
}

gpu_precision() {
  for precision in fp16 fp32; do
    queue_din precision --precision $precision --compile no \
      --limit 16 --epochs 5 --prompt-epochs 20 --micro-batch 128
  done | run_queue
  run_bench tables "$work/precision"
}

gpu_features() { run_once features bash run.sh speed "$OFFICE_HOME" --only images --backbone RN50; }

gpu() { for part in step din pacs cub ablation precision features; do "gpu_$part"; done; }

for part in "${@:-cpu}"; do "$part"; done
