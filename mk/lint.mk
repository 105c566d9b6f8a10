# Each file has a stamp, so that only what has changed is checked again.
# `make lint FILES='daemon/store tests/unit/store_test.c'` checks just those files and directories.
# The layering is a property of the whole tree, and is checked whenever a C file is.

FILES ?= proto daemon client tests tools bench examples completion debian .ci
lint_files := $(sort $(shell find $(wildcard $(FILES)) -type f -not -path '*/build/*' \
                                  -not -path '*/__pycache__/*' -not -path '*.egg-info/*'))
scripts_for = $(shell grep -lsIE -m1 '^\#!.*\b($(1))$$' /dev/null \
                  $(filter-out %.c %.h %.md %.py,$(lint_files)))
lint_c := $(filter %.c %.h,$(lint_files))
lint_tidy = $(filter-out $(if $(CUDA_INCLUDE),,tests/fake_cuda/%),$(filter %.c,$(lint_c)))
lint_shell = $(sort $(filter %.sh %.bash,$(lint_files)) $(call scripts_for,sh|bash))
lint_python = $(filter %.py,$(lint_files)) $(call scripts_for,python3)
lint_typed = $(filter-out tests/% %/setup.py,$(lint_python) $(filter %.pyi,$(lint_files)))
stamps = $(patsubst %,build/lint/%.$(1),$(2))

# The compiler's flags for one file, for the tools that read it without building it.
python_include = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))' 2>/dev/null)
tool_flags = $(KVD_CPPFLAGS) -std=gnu11 $(if $(filter client/python/%,$(1)),-isystem $(python_include))

.PHONY: lint lint-files lint-layers format
lint: ## Check format, layering, C, shell and Python (FILES=... for some)
	@$(DEPS) --check build lint
	@$(MAKE) $(SUBMAKE_FLAGS) --keep-going --output-sync $(if $(lint_c),lint-layers) lint-files
	@echo 'The lint found nothing.'

lint-layers: ## Check only which folders include which
	@$(PYTHON) tools/check-layers $(filter -I%,$(KVD_CPPFLAGS))

ifneq ($(filter lint-files,$(MAKECMDGOALS)),)
lint-files: $(call stamps,format,$(lint_c)) $(call stamps,tidy,$(lint_tidy)) \
            $(call stamps,shellcheck,$(lint_shell)) $(call stamps,flake8,$(lint_python))
	$(if $(lint_typed),@mypy --strict --scripts-are-modules --cache-dir build/lint/mypy $(lint_typed),@:)
-include $(wildcard $(call stamps,d,$(lint_c)))
endif

stamp = mkdir -p $(@D) && touch $@

build/lint/%.format: % .clang-format
	@clang-format --dry-run -Werror $< && $(stamp)

build/lint/%.tidy: % .clang-tidy tests/.clang-tidy
	@mkdir -p $(@D) && $(CC) $(call tool_flags,$<) -MM -MP -MT $@ -MF $(@:.tidy=.d) $<
	@clang-tidy --quiet $< -- $(call tool_flags,$<) -fno-caret-diagnostics && $(stamp)

build/lint/%.shellcheck: %
	@shellcheck --external-sources $< && $(stamp)

build/lint/%.flake8: % setup.cfg
	@flake8 $< && $(stamp)

format: ## Format the C files in place (FILES=... for some)
	@clang-format -i $(lint_c)

compile_entry = {"directory": "$(CURDIR)", "file": "$(1)", "command": "$(CC) $(call tool_flags,$(1)) $(WARNINGS) -c $(1)"}
.PHONY: compile_commands.json
compile_commands.json: ## Write the compilation database, for clangd and the like
	@printf '%s\n' $(foreach file,$(filter %.c,$(lint_c)),'$(call compile_entry,$(file))') | \
	    sed '1s/^/[/; $$!s/$$/,/; $$s/$$/]/' >$@
