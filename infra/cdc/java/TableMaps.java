package hawser.capture;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import com.github.shyiko.mysql.binlog.event.TableMapEventData;
import com.github.shyiko.mysql.binlog.event.TableMapEventMetadata;
import com.github.shyiko.mysql.binlog.event.TableMapEventMetadata.DefaultCharset;
import com.github.shyiko.mysql.binlog.event.deserialization.ColumnType;
import io.debezium.connector.binlog.BinlogConnectorConfig;
import io.debezium.relational.Column;
import io.debezium.relational.RelationalDatabaseSchema;
import io.debezium.relational.Table;
import io.debezium.relational.TableEditor;
import io.debezium.relational.TableId;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.Function;
import java.util.stream.IntStream;

/**
 * Registers each table with Debezium as the binlog's own table map describes it, and sends that description before the
 * first row that uses it. Debezium is not told the primary key, so it does not split a key's update into two changes.
 */
final class TableMaps {
    private static final Map<String, List<String>> OWN_COLUMNS = Map.of(
            "hawser.marker", List.of("kind", "n", "note"),
            "hawser.ledger", List.of("origin", "epoch", "stream", "n", "seq", "outcome", "letters"));

    private final RelationalDatabaseSchema schema;
    private final BinlogConnectorConfig config;
    private final OwnRecords records;
    private final Function<TableId, List<String>> catalog;
    private final Map<TableId, TableMapEventData> described = new HashMap<>();

    TableMaps(
            RelationalDatabaseSchema schema,
            BinlogConnectorConfig config,
            OwnRecords records,
            Function<TableId, List<String>> catalog) {
        this.schema = schema;
        this.config = config;
        this.records = records;
        this.catalog = catalog;
    }

    /** Forgets the descriptions, so that after DDL every table is described again, even an unchanged one. */
    void forget() {
        described.clear();
    }

    /** Registers and describes a table if its map is new. Returns whether the table is captured. */
    boolean register(TableMapEventData map, long position) throws InterruptedException {
        var id = new TableId(map.getDatabase(), null, map.getTable());
        if (described.get(id) == map) return true;
        if (!config.getTableFilters().dataCollectionFilter().isIncluded(id)) return false;
        TableMapEventMetadata metadata = Objects.requireNonNullElseGet(map.getEventMetadata(), TableMapEventMetadata::new);
        List<String> names = metadata.getColumnNames() == null
                ? OWN_COLUMNS.getOrDefault(id.toString(), List.of())
                : metadata.getColumnNames().stream().map(EventReader::name).toList();
        schema.refresh(forDebezium(id, map, names));
        List<Integer> key = metadata.getPrimaryKeysWithPrefix() == null
                ? Objects.requireNonNullElse(metadata.getSimplePrimaryKeys(), List.of())
                : List.copyOf(metadata.getPrimaryKeysWithPrefix().keySet());
        records.send("table_map", position, Map.of(
                "db", map.getDatabase(), "table", map.getTable(), "names", names, "key", key, "columns", columns(map, metadata)));
        described.put(id, map);
        return true;
    }

    /**
     * Builds Debezium's table. If the map has no names, or Debezium would confuse two of them, each column is named by its
     * position and a space. No MySQL name ends in a space.
     */
    private Table forDebezium(TableId id, TableMapEventData map, List<String> names) {
        int count = map.getColumnTypes().length;
        boolean named = names.stream().map(String::toLowerCase).distinct().count() == count;
        List<String> fields = named ? names : places(id, count, names);
        TableEditor table = Table.editor().tableId(id);
        for (int at = 0; at < count; at++) {
            table.addColumn(Column.editor().name(fields.get(at)).type(type(map, at).name()).optional(true).create());
        }
        return table.create();
    }

    /** Names columns by position. One that the site keeps out of Kafka keeps its real name, by which Debezium drops it. */
    private List<String> places(TableId id, int count, List<String> mapped) {
        List<String> names = !config.isColumnsFiltered() ? List.of() : mapped.isEmpty() ? catalog.apply(id) : mapped;
        return IntStream.range(0, count)
                .mapToObj(at -> at < names.size() && !isCaptured(id, names.get(at)) ? names.get(at) : at + " ")
                .toList();
    }

    private boolean isCaptured(TableId id, String column) {
        return config.getColumnFilter().matches(id.catalog(), id.schema(), id.table(), column);
    }

    /** Returns a column's type. The binlog lists ENUM and SET as strings, with the real type in the metadata's first byte. */
    private static ColumnType type(TableMapEventData map, int at) {
        ColumnType type = ColumnType.byCode(map.getColumnTypes()[at] & 0xFF);
        return type == ColumnType.STRING ? ColumnType.byCode(map.getColumnMetadata()[at] >> 8 | 0x30) : type;
    }

    /** Describes the columns. Each list in the metadata has entries only for the columns of its own kind. */
    private static List<Map<String, Object>> columns(TableMapEventData map, TableMapEventMetadata metadata) {
        Iterator<Integer> textCollations = collations(metadata.getDefaultCharset(), metadata.getColumnCharsets());
        Iterator<Integer> labelCollations =
                collations(metadata.getEnumAndSetDefaultCharset(), metadata.getEnumAndSetColumnCharsets());
        Iterator<String[]> enums = each(metadata.getEnumStrValues()), sets = each(metadata.getSetStrValues());
        Iterator<Integer> geometries = each(metadata.getGeometryTypes());
        List<Map<String, Object>> columns = new ArrayList<>();
        for (int at = 0; at < map.getColumnTypes().length; at++) {
            ColumnType type = type(map, at);
            Map<String, Object> column = new HashMap<>();
            column.put("type", type.name());
            column.put("size", map.getColumnMetadata()[at]);
            column.put("nullable", map.getColumnNullability().get(at));
            column.put("unsigned", metadata.getSignedness() != null && metadata.getSignedness().get(at));
            switch (type) {
                case STRING, VARCHAR, VAR_STRING, BLOB -> column.put("collation", next(textCollations));
                case GEOMETRY -> column.put("geometry", next(geometries));
                case ENUM, SET -> {
                    column.put("collation", next(labelCollations));
                    String[] labels = Objects.requireNonNullElse(next(type == ColumnType.ENUM ? enums : sets), new String[0]);
                    column.put("labels", Arrays.stream(labels).map(it -> ExactValues.bytes(it.getBytes(ISO_8859_1))).toList());
                }
                default -> {}
            }
            columns.add(column);
        }
        return columns;
    }

    /** Returns the collations, which the metadata has either as a list, or as a default and its exceptions. */
    private static Iterator<Integer> collations(DefaultCharset usual, List<Integer> listed) {
        if (usual == null) return each(listed);
        Map<Integer, Integer> others = Objects.requireNonNullElse(usual.getCharsetCollations(), Map.of());
        return IntStream.iterate(0, at -> at + 1).map(at -> others.getOrDefault(at, usual.getDefaultCharsetCollation())).iterator();
    }

    private static <T> Iterator<T> each(List<T> list) {
        return Objects.requireNonNullElse(list, List.<T>of()).iterator();
    }

    private static <T> T next(Iterator<T> values) {
        return values.hasNext() ? values.next() : null;
    }
}
