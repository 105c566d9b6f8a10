# The Containerfile without an engine. The tests are those that `make test` runs in a made-up root.

.PHONY: test-image
test-image: ## As root: run the Containerfile's steps in a bare Debian, and the pods' tests in the result
	@$(DEPS) build test image
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= all python
	tools/bare-image build/image
	KVD_IMAGE=build/image/root $(PYTHON) -B -m pytest -q tests/system/test_containers.py
