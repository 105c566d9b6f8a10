# The tests of kvd.engines inside the real engines. `make test` needs none of this.

ENGINES := build/engines

.PHONY: engines test-engines
engines: $(ENGINES)/installed ## Install vLLM, LMCache, SGLang and a small model into build/engines

$(ENGINES)/installed: tests/engines/install tests/engines/requirements.txt
	tests/engines/install $(ENGINES) && touch $@

# Each file has its own process, since the engines change torch for all that runs beside them.
test-engines: engines ## Test the back ends in those engines, on the CPU and with no network (TESTS)
	@$(DEPS) --check build test
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= all python
	@for file in $$(ls tests/engines/test_*.py | grep -E '$(TESTS)'); do \
	    PATH=$(CURDIR)/$(ENGINES)/bin:$$PATH PYTHONPATH=$(CURDIR)/build/python:$(CURDIR)/tests/engines/stand_ins \
	    tools/offline $(ENGINES)/bin/python -m pytest -q --disable-warnings $$file || failed=1; \
	done; [ -z "$$failed" ]
