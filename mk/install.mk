PREFIX ?= /usr/local
system_prefix := $(filter /usr /usr/local,$(PREFIX:/=))
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
MANDIR ?= $(DATADIR)/man
DOCDIR ?= $(DATADIR)/doc/kvd
UNITDIR ?= $(PREFIX)/lib/systemd/system
SYSUSERSDIR ?= $(PREFIX)/lib/sysusers.d
COMPLETIONDIR ?= $(DATADIR)/bash-completion/completions
# Under a private prefix nothing lands outside it, and programs find the library by its run path.
SYSCONFDIR ?= $(if $(system_prefix),,$(PREFIX))/etc
LOCALSTATEDIR ?= $(PREFIX)/var
comma := ,
rpath := $(if $(system_prefix),, -Wl$(comma)-rpath$(comma)$${libdir})

programs := kvd kvctl kvbench
man_pages := $(patsubst man/%.scd,%,$(wildcard man/*.scd))
library_calls = ${shell sed -nE 's/^KVD_API [^(]*\b(kvd_\w+)[(].*/\1/p' client/lib/include/kvd.h}
installed_conf = $(DESTDIR)$(SYSCONFDIR)/kvd/kvd.conf

# Under a private prefix the settings need no privileges: kvd uses its user's own socket, and keeps
# its data in the prefix. The unit maps both back to where the service has them, so one file serves
# either way. Only the service shares its socket with a group, and only root can set one up.
ifeq ($(system_prefix),)
data_dir = $(abspath $(LOCALSTATEDIR))/lib/kvd
conf_edits = -e 's|/etc/kvd/|$(SYSCONFDIR)/kvd/|' -e 's|"/var/lib/kvd"|"$(data_dir)"|' \
    -e 's|^socket = |\# Without a path each user has a socket, which kvctl finds by itself.\n\#&|' \
    $(if $(DESTDIR)$(filter 0,$(shell id -u)),,-e 's|^socket_mode = |\#&|')
unit_edits = -e '/^StateDirectory=/a BindPaths=/var/lib/kvd:$(data_dir)' \
    -e '/^RuntimeDirectory=/a Environment=XDG_RUNTIME_DIR=/run/kvd'
endif
fresh_conf = sed -e '' $(conf_edits) conf/kvd.conf

refresh_libraries = $(if $(DESTDIR),,$(if $(system_prefix),@[ "$$(id -u)" != 0 ] || ldconfig))

.PHONY: man install uninstall deb
man: $(addprefix build/man/,$(man_pages)) ## Build the man pages

build/man/%: man/%.scd
	@mkdir -p $(@D) && $(DEPS) --check install
	$(call quiet,MAN)scdoc <$< >$@

# $(call place,MODE,DIRECTORY,FILES) and $(call fill,TEMPLATE,PATH,SED_ARGUMENTS)
place = install -D -m $(1) -t '$(DESTDIR)$(2)' $(3)
fill = sed $(3) $(1) | install -D -m 644 /dev/stdin '$(DESTDIR)$(2)'

install: all man ## Install under PREFIX (/usr/local), within DESTDIR
	$(call place,755,$(BINDIR),$(addprefix $(BUILD)/bin/,$(programs)))
	$(call place,644,$(INCLUDEDIR),$(BUILD)/include/kvd.h)
	$(call place,644,$(LIBDIR),$(BUILD)/lib/libkvd.a $(BUILD)/lib/libkvd.so.$(VERSION))
	@ln -sf libkvd.so.$(VERSION) '$(DESTDIR)$(LIBDIR)/libkvd.so.$(SOVERSION)'
	@ln -sf libkvd.so.$(SOVERSION) '$(DESTDIR)$(LIBDIR)/libkvd.so'
	@$(call fill,client/lib/kvd.pc.in,$(LIBDIR)/pkgconfig/kvd.pc,$(foreach \
	    name,PREFIX LIBDIR INCLUDEDIR VERSION LIBRARY_PACKAGES rpath,-e 's|@$(name)@|$($(name))|'))
	@$(call fill,systemd/kvd.service,$(UNITDIR)/kvd.service, \
	    -e 's|/usr/bin/kvd|$(BINDIR)/kvd|' -e 's| /etc/kvd/| $(SYSCONFDIR)/kvd/|' $(unit_edits))
	@install -D -m 644 systemd/kvd.sysusers '$(DESTDIR)$(SYSUSERSDIR)/kvd.conf'
	@$(foreach page,$(man_pages),$(call place,644,$(MANDIR)/man$(subst .,,$(suffix $(page))),build/man/$(page)) &&) true
	@for name in $(library_calls); do ln -sf libkvd.3 "$(DESTDIR)$(MANDIR)/man3/$$name.3"; done
	@for name in $(programs); do install -D -m 644 completion/kvd.bash "$(DESTDIR)$(COMPLETIONDIR)/$$name"; done
	@$(call place,644,$(DOCDIR),LICENSE $(wildcard *.md))
	@$(call place,644,$(DOCDIR)/docs,$(wildcard docs/*.*))
	@$(call place,644,$(DOCDIR)/conf,$(wildcard conf/*.*))
	@if [ -e '$(installed_conf)' ] || [ -L '$(installed_conf)' ]; then \
	    echo 'Kept $(installed_conf). The shipped one is $(DOCDIR)/conf/kvd.conf.'; \
	else $(fresh_conf) | install -D -m 644 /dev/stdin '$(installed_conf)'; fi
	$(if $(data_dir),@mkdir -p '$(DESTDIR)$(dir $(data_dir))' && mkdir -p -m 700 '$(DESTDIR)$(data_dir)')
	$(refresh_libraries)
	$(if $(DESTDIR),,$(if $(system_prefix),@echo 'To start the service: systemd-sysusers && systemctl enable --now kvd', \
	    @echo 'To start it: $(BINDIR)/kvd -c $(installed_conf)'))

# $(call remove,DIRECTORY,NAMES)
remove = rm -f $(foreach name,$(2),'$(DESTDIR)$(1)/$(name)')

uninstall: ## Remove what install put there, but for the data and a changed kvd.conf
	$(call remove,$(BINDIR),$(programs))
	$(call remove,$(INCLUDEDIR),kvd.h)
	$(call remove,$(LIBDIR),pkgconfig/kvd.pc $(addprefix libkvd.,a so so.$(SOVERSION) so.$(VERSION)))
	@$(call remove,$(UNITDIR),kvd.service)
	@$(call remove,$(SYSUSERSDIR),kvd.conf)
	@$(call remove,$(MANDIR),$(foreach page,$(man_pages) $(library_calls:=.3),man$(subst .,,$(suffix $(page)))/$(page)))
	@$(call remove,$(COMPLETIONDIR),$(programs))
	@$(call remove,$(DOCDIR),LICENSE $(wildcard *.md docs/*.* conf/*.*))
	@if $(fresh_conf) | cmp -s - '$(installed_conf)'; then rm '$(installed_conf)'; \
	elif [ -e '$(installed_conf)' ]; then echo 'Kept $(installed_conf), which was changed.'; fi
	@rmdir $(foreach dir,$(DOCDIR)/docs $(DOCDIR)/conf $(DOCDIR) $(SYSCONFDIR)/kvd $(data_dir),'$(DESTDIR)$(dir)') 2>/dev/null || true
	$(refresh_libraries)

# This builds in a copy of the tree, because dpkg-buildpackage cleans its tree and writes beside it.
deb: ## Build the Debian packages into build/deb
	@$(DEPS) build install deb
	@rm -rf build/deb && mkdir -p build/deb/kvd
	@tar -c --exclude=./build --exclude=./.git . | tar -x -C build/deb/kvd
	cd build/deb/kvd && env -u MAKEFLAGS -u MAKELEVEL dpkg-buildpackage --build=binary --no-sign
	@rm -rf build/deb/kvd && ls build/deb/*.deb
