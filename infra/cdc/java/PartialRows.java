package hawser.capture;

import com.github.shyiko.mysql.binlog.event.DeleteRowsEventData;
import com.github.shyiko.mysql.binlog.event.EventData;
import com.github.shyiko.mysql.binlog.event.UpdateRowsEventData;
import com.github.shyiko.mysql.binlog.event.WriteRowsEventData;
import java.io.Serializable;
import java.util.BitSet;
import java.util.Map;

/** Puts each value into its own column where a session's binlog_row_image has left other columns out. */
final class PartialRows {
    private PartialRows() {}

    /** Widens an event's rows, and returns whether columns were left out. An update's old row fills gaps in its new row. */
    static boolean widen(EventData data, int width) {
        if (data instanceof WriteRowsEventData inserts && inserts.getIncludedColumns().cardinality() < width) {
            inserts.getRows().replaceAll(row -> spread(row, inserts.getIncludedColumns(), new Serializable[width]));
        } else if (data instanceof DeleteRowsEventData deletes && deletes.getIncludedColumns().cardinality() < width) {
            deletes.getRows().replaceAll(row -> spread(row, deletes.getIncludedColumns(), new Serializable[width]));
        } else if (data instanceof UpdateRowsEventData updates
                && Math.min(updates.getIncludedColumnsBeforeUpdate().cardinality(), updates.getIncludedColumns().cardinality()) < width) {
            updates.getRows().replaceAll(rows -> {
                Serializable[] before = spread(rows.getKey(), updates.getIncludedColumnsBeforeUpdate(), new Serializable[width]);
                return Map.entry(before, spread(rows.getValue(), updates.getIncludedColumns(), before.clone()));
            });
        } else {
            return false;
        }
        return true;
    }

    private static Serializable[] spread(Serializable[] values, BitSet included, Serializable[] row) {
        for (int from = 0, at = -1; from < values.length; from++) row[at = included.nextSetBit(at + 1)] = values[from];
        return row;
    }
}
