# Deployment: see docs/deployment.md. `make test-containers PYTEST_FLAGS='-k quota'` picks tests.
COMPOSE ?= docker compose
SECRET := docker/secret/secret

.PHONY: secret compose base-image test-containers test-images check-deployment

# A mounted secret keeps its owner and mode, and the containers' user is not you. So the file is
# open to all, and its folder to nobody else.
$(SECRET):
	install -d -m 700 $(@D)
	head -c 32 /dev/urandom | base64 | install -m 644 /dev/stdin $@

secret: $(SECRET) ## Make the secret that Compose and Kubernetes mount

compose: $(SECRET) ## Train Fashion-MNIST in containers, with Docker Compose
	$(COMPOSE) --file docker/compose.yaml up --build

# ---- Real containers, with no engine and no registry. These need root.

PODMAN := podman --runtime runc
# podman's own limits are above what a process may ask for on some machines.
PODMAN_LIMITS := --ulimit nofile=1024:1024 --ulimit nproc=1024:1024
BASE_IMAGE ?= localhost/reknit-base
# Only the docker format has health checks.
BUILD_IMAGE = $(PODMAN) build $(PODMAN_LIMITS) --network host --format docker --layers \
              --build-arg BASE=$(BASE_IMAGE) --file docker/Dockerfile $(IMAGE_FLAGS)

base-image:
	@[ "$$(id -u)" -eq 0 ] || { echo "The tests of containers need root." >&2; exit 1; }
	@scripts/packages.sh build test containers
	@$(PODMAN) image exists $(BASE_IMAGE) || { \
	    root=$$(mktemp -d) && trap 'rm -rf --one-file-system "$$root"' EXIT && chmod 755 "$$root" && \
	    debootstrap --variant=minbase bookworm "$$root" >/dev/null && \
	    tar -C "$$root" --exclude '*.deb' --exclude './var/lib/apt/lists/*_*' -c . | \
	        $(PODMAN) import --quiet - $(BASE_IMAGE); }

image-%: base-image
	@mkdir -p $(BUILD)
	@$(BUILD_IMAGE) --target $* --tag localhost/reknit-test:$* . >$(BUILD)/$@.log 2>&1 || \
	    { tail -n 40 $(BUILD)/$@.log; exit 1; }

CONTAINER_TESTS = PODMAN='$(PODMAN)' PODMAN_LIMITS='$(PODMAN_LIMITS)' \
                  $(PYTHON) -m pytest --quiet -c tests/pytest.ini --confcutdir tests/containers

test-containers: image-cpu $$(VENV)/installed ## Build the CPU image, and disturb a job in containers
	$(CONTAINER_TESTS) tests/containers/test_containers.py $(PYTEST_FLAGS)

test-images: image-pytorch image-cuda $$(VENV)/installed ## Build the PyTorch and CUDA images, and try them
	$(CONTAINER_TESTS) tests/containers/test_images.py $(PYTEST_FLAGS)

# ---- Offline validation

DEPLOY_TOOLS ?= $(BUILD)/deploy-tools

$(DEPLOY_TOOLS)/installed:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
	    docker-compose kustomize
	python3 -m venv $(@D)/venv
	$(@D)/venv/bin/pip install --quiet --disable-pip-version-check kubernetes-validate
	@touch $@

check-deployment: all $(SECRET) $(DEPLOY_TOOLS)/installed ## Validate the Compose file and the manifests
	$(BUILD)/bin/reknit check docker/job/job.yaml >/dev/null
	$(DEPLOY_TOOLS)/bin/docker-compose --file docker/compose.yaml config --quiet
	umask 077 && $(DEPLOY_TOOLS)/bin/kustomize build docker >$(BUILD)/manifests.yaml
	$(DEPLOY_TOOLS)/venv/bin/kubernetes-validate --strict --quiet $(BUILD)/manifests.yaml
