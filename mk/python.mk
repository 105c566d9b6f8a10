# The Python package, ready to import from $(BUILD)/python. pip builds it through setup.py instead.

PYTHON_PACKAGE := $(patsubst client/%,$(BUILD)/%,$(wildcard $(addprefix client/python/kvd/,*.py *.pyi py.typed engines/*.py))) \
                  $(BUILD)/python/kvd/_native.so
PYTHON_OBJECTS := $(call objects,$(call sources,client/python/native))

# The interpreter has no sanitizer, so every variant's tests import the plain package.
TEST_PROGRAMS += $(if $(VARIANT),plain-python,$(PYTHON_PACKAGE))

.PHONY: python plain-python python-link-flags wheel
plain-python:
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= python

python: $(PYTHON_PACKAGE) ## Build the Python package into build/python

WHEEL_DIRECTORY ?= build/dist
wheel: ## Build the Python wheel into build/dist
	$(PYTHON) -m pip wheel --no-build-isolation --no-deps --no-index -w $(WHEEL_DIRECTORY) client/python/

$(PYTHON_OBJECTS): KVD_CPPFLAGS += -isystem $(python_include)

# The package carries libkvd, and libsodium where the system has it as an archive. It loads the
# other libraries when it first needs them, through client/python/native/forwards.c.
sodium_archive = $(wildcard $(shell pkg-config --variable=libdir libsodium)/libsodium.a)
PYTHON_LINK_FLAGS = -Wl,--exclude-libs,ALL $(or $(sodium_archive),$(shell pkg-config --libs libsodium)) \
                    -pthread -ldl -lm

python-link-flags:
	@echo $(PYTHON_LINK_FLAGS)

$(BUILD)/python/kvd/_native.so: $(PYTHON_OBJECTS) $(BUILD)/lib/libkvd.a
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) -shared $^ $(PYTHON_LINK_FLAGS) -o $@
	@if nm -u $@ | grep ' U ' | grep -vE '@| U _?(Py|_[a-z]+san_)' >&2; then \
	    echo 'Each of these needs a row in client/python/native/forwards.c.' >&2; exit 1; fi

$(BUILD)/python/kvd/%: client/python/kvd/%
	@install -D -m 644 $< $@

# The benchmark has a section for Python, which needs its headers.
bench: $(if $(wildcard $(python_include)/Python.h),python)
