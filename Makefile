# The sweeps themselves are in conf/sweep/, so they also run from an installed package.
RECIPE ?= paper
SEEDS ?= 0,1,2
DATA ?= cifar100 wiki3029 imdb
OUT ?= outputs
ARGS ?=
TRITONS ?= 3.6.0 3.7.0 3.7.1 3.8.0 3.9.0

# The first Python 3.14+ on PATH. The search is repeated from / because a pyenv shim fails in this directory if the
# version in .python-version is not installed.
PYTHON ?= $(or $(shell for directory in . /; do for name in python3 python3.15 python3.14; do \
  (cd $$directory && $$name -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)') 2>/dev/null && exit; \
  done; done),$(error Python 3.14 or later is required: install it, or set PYTHON to its path))

# PY=... uses an environment of your own, and sets nothing up.
ifndef PY
PY := .venv/bin/python
BASE := .venv/.base
DEV := .venv/.dev
BENCH := .venv/.bench
endif

# Recipes are not echoed; `make --dry-run` prints them.
.SILENT:
PIP_INSTALL = $(PY) -m pip install --quiet --disable-pip-version-check

# A command-line variable is a Hydra override, as in `make run objective=supcon train.steps=100`, unless its name is
# in upper case. Hydra rejects an unknown key. `value` leaves an interpolation such as ${seed} unexpanded.
# The loop variables are in upper case so that they shadow no key, such as `name`.
LOWER_CASE := a b c d e f g h i j k l m n o p q r s t u v w x y z
COMMAND_LINE_NAMES := $(foreach NAME,$(.VARIABLES),$(if $(filter command,$(origin $(NAME))),$(NAME)))
OVERRIDE_KEYS := $(sort $(foreach NAME,$(COMMAND_LINE_NAMES),$(foreach LETTER,$(LOWER_CASE),$(if $(findstring $(LETTER),$(NAME)),$(NAME)))))
OVERRIDES := $(foreach KEY,$(OVERRIDE_KEYS),'$(KEY)=$(subst ','\'',$(value $(KEY)))') $(ARGS)
COMMA := ,
SEED_LIST := $(subst $() ,$(COMMA),$(strip $(subst $(COMMA), ,$(SEEDS))))

# $(call select_datasets,DATA SETS) lists those that DATA includes. An unknown name in DATA is an error.
DATASETS := cifar100 wiki3029 imdb
select_datasets = $(if $(filter-out $(DATASETS),$(DATA)),$(error DATA=$(DATA) is invalid: choose from $(DATASETS)),$(filter $(1),$(DATA)))
require_jobs = $(or $(strip $(1)),$(error DATA=$(DATA) selects no job of the target $@))

# $(call list_jobs,SWEEP,DATA SETS) lists SWEEP:DATA for each selected data set.
list_jobs = $(foreach data,$(call select_datasets,$(2)),$(1):$(data))
TABLE1 = $(call list_jobs,table1,cifar100 wiki3029)
TABLE2 = $(call list_jobs,table2,cifar100 wiki3029 imdb)
FIGURES = $(foreach sweep,negatives labels labels_supervised,$(call list_jobs,$(sweep),cifar100 wiki3029)) $(TABLE2)

# $(call run_sweeps,DIRECTORY,JOBS) runs them all and reports, even if some fail.
define run_sweeps
failed=0; for job in $(call require_jobs,$(2)); do \
  $(PY) -m curlrun +sweep=$${job%:*} sweep.data=$${job#*:} sweep.recipe=$(RECIPE) "sweep.out=$(OUT)/$(1)-$(RECIPE)" \
    seed=$(SEED_LIST) $(OVERRIDES); \
  status=$$?; [ $$status -lt 128 ] || exit $$status; [ $$status = 0 ] || failed=1; \
done; $(PY) -m curlrun.report "$(OUT)/$(1)-$(RECIPE)" && exit $$failed
endef

# Each tuned setting has at least three values, so that its best can be interior. The best differ between data sets.
LOSSES ?= logistic hinge supcon debiased hard spectral moco byol vicreg barlow_twins
T := objective.temperature
logistic.cifar100 := objective=logistic $(T)=0.03,0.05,0.1,0.2
logistic.wiki3029 := objective=logistic $(T)=0.01,0.02,0.03,0.05
hinge.cifar100 := objective=hinge $(T)=0.1,0.3,1.0 objective.k=1,4,16
hinge.wiki3029 := objective=hinge $(T)=0.03,0.1,0.3 objective.k=1,4,16
supcon.cifar100 := objective=supcon $(T)=0.03,0.05,0.1,0.2
supcon.wiki3029 := objective=supcon $(T)=0.05,0.07,0.1,0.14
debiased.cifar100 := objective=debiased $(T)=0.05,0.1,0.2 objective.collision=0.003,0.03,0.3
debiased.wiki3029 := objective=debiased $(T)=0.035,0.055,0.08 objective.collision=0.00003,0.0003,0.003
hard.cifar100 := name=hard objective=debiased $(T)=0.05,0.1,0.2 objective.hardness=0.1,0.3,1.0
hard.wiki3029 := name=hard objective=debiased $(T)=0.05,0.08,0.12 objective.hardness=0.1,0.3,1.0 objective.collision=0.001
spectral.cifar100 := objective=spectral $(T)=0.03,0.1,0.2,0.4
spectral.wiki3029 := $(spectral.cifar100)
moco.cifar100 := objective=moco $(T)=0.03,0.07,0.15 objective.momentum=0.8,0.97,0.995
moco.wiki3029 := $(moco.cifar100)
byol.cifar100 := objective=byol objective.momentum=0.5,0.9,0.97,0.995
byol.wiki3029 := $(byol.cifar100)
vicreg.cifar100 := objective=vicreg objective.covariance=8,32,128,512
vicreg.wiki3029 := $(vicreg.cifar100)
barlow_twins.cifar100 := objective=barlow_twins objective.redundancy=0.01,0.05,0.3,2
barlow_twins.wiki3029 := $(barlow_twins.cifar100)
get_grid = $(or $($(1).$(2)),$(error There is no grid for the loss $(1)))
GRIDS = $(foreach data,$(call select_datasets,cifar100 wiki3029),$(foreach loss,$(LOSSES),"sweep.data=$(data) $(call get_grid,$(loss),$(data))"))

# A CIFAR-100 recipe and its supervised twin are tuned on the same grid.
twins.paper := train.matrix_lr=0.025,0.05,0.1
twins.best := train.lr=0.08,0.16,0.32
twins.cpu := train.matrix_lr=0.025,0.05,0.1 $(T)=0.02,0.07,0.2

.PHONY: help run test lint table1 table2 figures paper losses claims theory compare transfer bench check-gpu measure-gpu check-triton

help: ## List the targets
	sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 14
	echo 'Options: RECIPE=paper|best|cpu  SEEDS=0,1,2  DATA="cifar100 wiki3029 imdb"  OUT=outputs  and any key=value'

run: $(BASE) ## Train on scikit-learn's digits, offline, and print the table
	$(PY) -m curlrun $(OVERRIDES)

test: $(DEV) ## Run the tests
	$(PY) -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(DEV) ## Run ruff, mypy and the check of the import direction
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "from importlinter.cli import lint_imports_command as main; main()" --no-cache

table1: $(BASE) ## The paper's Table 1: contrastive against supervised
	$(call run_sweeps,paper,$(TABLE1))

table2: $(BASE) ## The paper's Table 2: block sizes, and QuickThoughts
	$(call run_sweeps,paper,$(TABLE2))

figures: $(BASE) ## The plots against blocks, negatives, block size and labels, and the losses through training
	$(call run_sweeps,paper,$(FIGURES))

paper: $(BASE) ## All three, in one report
	$(call run_sweeps,paper,$(TABLE1) $(FIGURES))

losses: $(BASE) ## Tune every loss, compare them on test data, and plot accuracy against noise
	for grid in $(GRIDS); do \
	  $(PY) -m curlrun.tune +sweep=losses $$grid sweep.recipe=$(RECIPE) "sweep.out=$(OUT)/losses-$(RECIPE)" \
	    seed=$(SEED_LIST) $(OVERRIDES) || exit $$?; \
	done
	$(call run_sweeps,losses,$(call list_jobs,noise,cifar100 wiki3029))

claims: $(BASE) ## Contrastive against supervised with both tuned, and CURL against QuickThoughts with an LSTM
	for twin in $(if $(call select_datasets,cifar100),"" _supervised); do \
	  $(PY) -m curlrun.tune +sweep=twins "sweep.twin='$$twin'" $(twins.$(RECIPE)) sweep.recipe=$(RECIPE) \
	    "sweep.out=$(OUT)/claims-$(RECIPE)" seed=$(SEED_LIST) $(OVERRIDES) || exit $$?; \
	done
	$(if $(call select_datasets,imdb),$(call run_sweeps,claims,lstm:imdb))

theory: $(BASE) ## The theory at work on Gaussian classes, on a CPU
	$(PY) -m scripts.tour "$(OUT)/theory" $(OVERRIDES)

compare: $(BASE) ## Untrained, rotation, augmentation, CURL and supervised, on CIFAR-100
	$(call run_sweeps,methods,compare_untrained:cifar100 compare:cifar100 compare_curl:cifar100)

transfer: $(BASE) ## Train on 2, 10 and 50 classes, and judge on 50 others
	$(call run_sweeps,methods,transfer:cifar100)

bench: $(BENCH) ## Time each feature beside its best peer; ARGS names some of them
	$(PY) -m scripts.bench $(ARGS)

check-gpu: $(BASE) ## Run every encoder and fast path on the GPU, against the CPU; needs no data
	$(PY) -m scripts.check_gpu $(ARGS)

check-triton: $(BASE) ## Compile the kernels under each Triton from 3.6 to 3.9; needs no GPU
	for version in $(TRITONS); do \
	  directory=.triton/$$version; \
	  test -d $$directory || $(PIP_INSTALL) --no-deps --target $$directory triton==$$version || exit 1; \
	  PYTHONPATH=$$directory $(PY) -m scripts.compile_kernels 90,GRU,160,bfloat16 86,LSTM,97,float32 || exit 1; \
	done

measure-gpu: $(BENCH) ## Measure every figure that needs a CUDA device
	$(PY) -m scripts.gpu_targets "$(OUT)/gpu" $(OVERRIDES)
	$(PY) -m scripts.bench

.venv/.base: pyproject.toml
	echo 'Installing curlrun into .venv; the first installation downloads PyTorch and takes a few minutes.'
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	echo 'Installing the extra $* into .venv.'
	$(PIP_INSTALL) -e '.[$*]'
	touch $@
