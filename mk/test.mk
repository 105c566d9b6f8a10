# TESTS=REGEX picks test files by name. Other files in mk/ add to TEST_PROGRAMS what tests need.

run_tests = TESTS='$(TESTS)' $(PYTHON) tests/run.py

# Where guests cannot run, their tests are skipped and say why. With TEST_REQUIRED=guest they fail.
need_guests = $(DEPS) guests || echo 'The tests in guests will be skipped.' >&2

.PHONY: test test-unit test-system test-guest test-tsan test-tsan-short test-package test-programs coverage endurance chaos
test: ## Install what is missing, then run all tests: plain, under ASan and UBSan, and in guests
	@$(DEPS) build install test
	@$(need_guests)
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= test-programs
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT=asan test-programs
	@$(run_tests) guest:build system:build/asan system:build unit:build/asan unit:build

test-unit: ## Run the cmocka tests of one VARIANT
test-system: ## Run the tests of real processes of one VARIANT
test-guest: ## Run the tests over Soft-RoCE of one VARIANT
test-unit test-system test-guest: test-%:
	@$(DEPS) --check build install test
	@$(MAKE) $(SUBMAKE_FLAGS) test-programs
	@$(run_tests) $*:$(BUILD)

test-tsan: ## Run the unit and system tests under ThreadSanitizer
	@$(DEPS) --check build install test
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT=tsan test-programs
	@$(run_tests) system:build/tsan unit:build/tsan

# These tests have the most threads at work. Those with one worker or one client would add little.
THREADED_UNITS := copy|gpu|log|store_pool
THREADED_TESTS := /test_(behaviour|cluster|daemon|memcached|metrics|outages|storage)\.py|/($(THREADED_UNITS))_test
NOT_THREADED := shm-1 or tcp-1 or too_large_for_memory or comes_back_whole[reject] or after_2038
test-tsan-short: TESTS = $(THREADED_TESTS)
test-tsan-short: ## Run about two minutes of those, with the most concurrency
	@$(DEPS) --check build install test
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT=tsan threaded-test-programs
	@PYTEST_ADDOPTS='-k "not ($(NOT_THREADED))"' $(run_tests) system:build/tsan unit:build/tsan

$(call objects,tests/unit/sharing_test.c): KVD_CPPFLAGS += $(if $(VARIANT),-DINSTRUMENTED=1)

ENDURANCE_SECONDS ?= 1200
endurance: all ## Run the real daemon under mixed load and killed clients for ENDURANCE_SECONDS
	@$(DEPS) --check test
	KVD_BUILD=$(BUILD) KVD_ENDURANCE_SECONDS=$(ENDURANCE_SECONDS) \
	    $(PYTHON) -B -m pytest -qs tests/system/test_endurance.py

CHAOS_SECONDS ?= 1800
chaos: all python ## Put real clusters through faults for CHAOS_SECONDS, from SEED, and check their history
	@$(DEPS) --check test
	KVD_BUILD=$(BUILD) KVD_CHAOS_SECONDS=$(CHAOS_SECONDS) KVD_CHAOS_SEED=$(SEED) \
	    $(PYTHON) -B -m pytest -qsx tests/system/test_chaos.py

test-package: deb ## Build the Debian packages, and check them
	@$(DEPS) test packaging
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= all
	@$(run_tests) package:build

# TEST_PROGRAMS is expanded late, because files that are read after this one add to it too.
.SECONDEXPANSION:
test-programs: all man $(UNIT_TESTS) $$(TEST_PROGRAMS)
	@:

.PHONY: threaded-test-programs
threaded-test-programs: all $(foreach name,$(subst |, ,$(THREADED_UNITS)),$(BUILD)/tests/$(name)_test) \
                        $$(filter-out $$(SIMULATOR) $$(FUZZERS) $$(BENCH_TOOLS),$$(TEST_PROGRAMS))
	@:

# Each guest writes its counts into a tree of its own, which needs the compiler's notes beside them.
coverage: ## Report the lines that the tests run, in build/coverage/html
	@$(DEPS) build install test coverage
	@$(need_guests)
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT=coverage test-programs
	@rm -rf build/coverage/guests build/coverage/html && find build/coverage -name '*.gcda' -delete
	@$(run_tests) guest:build/coverage system:build/coverage unit:build/coverage || failed=1; \
	for counts in $$(find build/coverage -path '*/guests/*.gcda'); do \
	    notes=build/coverage/obj/$${counts#*/obj/}; cp $${notes%da}no $${counts%da}no; \
	done; \
	mkdir build/coverage/html && \
	gcovr -j $$(nproc) --filter proto/ --filter daemon/ --filter client/lib/ --txt --print-summary \
	    --gcov-ignore-parse-errors --html-details build/coverage/html/index.html build/coverage && \
	[ -z "$$failed" ]
