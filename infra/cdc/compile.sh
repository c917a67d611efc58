#!/bin/sh
# compile.sh JARS FOLDER: puts Hawser's plug-in and the settings into FOLDER, for the class path.
set -eu
here=$(dirname "$0")
"${JAVA_HOME:+$JAVA_HOME/bin/}javac" -proc:none --release 17 -cp "$1/*" -d "$2" "$here"/java/*.java
cp -R "$here/java/META-INF" "$here"/*.properties "$here/jvm.options" "$2"
