# `make install PREFIX=/opt/reknit DESTDIR=/staging`. The programs find the library and the CUDA
# modules in ../lib, so the folders under PREFIX are fixed and the tree may be moved whole.
PREFIX ?= /usr/local
TARGET = $(DESTDIR)$(PREFIX)

RELEASE := $(shell sed -n 's/^.define REKNIT_RELEASE "\(.*\)"/\1/p' common/base/basics.h)
HEADERS := services/worker/reknit.h services/buffers/reknit_policy.h
MODULES = $(CUDA_MODULE) $(TRAINER_CUDA)

SPACE := $() $()
COMMA := ,

# Outside /usr the dynamic loader may not look, or not until ldconfig has run.
define PKG_CONFIG_FILE
prefix=$(subst $(SPACE),\$(SPACE),$(PREFIX))
includedir=$${prefix}/include
libdir=$${prefix}/lib

Name: reknit
Description: Elastic data-parallel training with the same bits whatever fails
Version: $(RELEASE)
Cflags: -I$${includedir}
Libs: -L$${libdir} -lreknit$(if $(filter /usr /usr/,$(PREFIX)),, -Wl$(COMMA)-rpath$(COMMA)$${libdir})
endef

.PHONY: install install-runtime uninstall absolute-prefix

absolute-prefix:
	$(if $(filter /%,$(firstword $(PREFIX))),,$(error PREFIX must be an absolute path, not '$(PREFIX)'))

# What running a job takes, which is also what a wheel holds.
install-runtime: absolute-prefix $(PROGRAMS) $(LIBREKNIT) $$(MODULES)
	install -D -t "$(TARGET)/bin" $(PROGRAMS)
	install -D -m 644 -t "$(TARGET)/lib" $(LIBREKNIT) $(MODULES)

install: export PKG_CONFIG_TEXT = $(PKG_CONFIG_FILE)
install: install-runtime ## Install the commands, the library, its headers and reknit.pc in PREFIX
	mv "$(TARGET)/lib/$(SONAME)" "$(TARGET)/lib/libreknit.so.$(RELEASE)"
	ln -s libreknit.so.$(RELEASE) "$(TARGET)/lib/$(SONAME)"
	ln -sf $(SONAME) "$(TARGET)/lib/libreknit.so"
	install -D -m 644 -t "$(TARGET)/include" $(HEADERS)
	printenv PKG_CONFIG_TEXT | install -D -m 644 /dev/stdin "$(TARGET)/lib/pkgconfig/reknit.pc"

INSTALLED = $(addprefix bin/,$(notdir $(PROGRAMS))) $(addprefix include/,$(notdir $(HEADERS))) \
            $(addprefix lib/,libreknit.so $(SONAME) $(SONAME).* libreknit-cuda.so \
                             libreknit-trainer-cuda.so pkgconfig/reknit.pc)

uninstall: absolute-prefix ## Remove what `make install` put in PREFIX
	rm -f $(addprefix "$(TARGET)"/,$(INSTALLED))
