#!/bin/sh
# java-root.sh ROOT: installs Kafka, Debezium and Hawser's plug-in, with only the parts of Java that they use.
set -eu
root=$1
modules=java.compiler,java.desktop,java.instrument,java.management,java.naming,java.net.http,java.scripting
modules=$modules,java.security.jgss,java.security.sasl,java.sql,jdk.charsets,jdk.crypto.ec,jdk.management,jdk.net,jdk.unsupported
jlink --add-modules "$modules" --strip-java-debug-attributes --no-header-files --no-man-pages --output "$root/opt/java"
cd "$root/opt/java/lib"
# The libraries for graphics and sound are not needed.
rm -f libawt* libfontmanager.so libjavajpeg.so libjawt.so libjsound.so liblcms.so libmlib_image.so libsplashscreen.so
cp -R /build/jars "$root/opt/jars"
sh /build/cdc/compile.sh /build/jars "$root/opt/plugin"
cp -R --parents /usr/lib/locale/C.utf8 "$root"
sh /build/finish-root.sh "$root"
